import random

import hypothesis
from absl.testing import absltest, parameterized
from hypothesis import strategies

from mlm.text.store.repeats import RepeatMeter


def exact_share(lines):
    return 1 - len("".join(set(lines)).encode()) / len("".join(lines).encode())


def measured_share(lines, **options):
    meter = RepeatMeter(**options)
    for start in range(0, len(lines), 700):
        meter.add(lines[start : start + 700])
    return meter.share()


class RepeatMeterTest(parameterized.TestCase):
    @hypothesis.settings(max_examples=50, derandomize=True, deadline=None, database=None)
    @hypothesis.given(strategies.lists(strategies.text("aé", min_size=1, max_size=4), min_size=1))
    def test_a_small_text_is_measured_exactly(self, lines):
        self.assertAlmostEqual(measured_share(lines), exact_share(lines))

    @parameterized.parameters((0, 1), (30_000, 1), (0, 2))
    def test_a_sample_stays_close_however_the_repeats_are_spread(self, frequent, copies):
        rng = random.Random(0)
        lines = [f"{index}" + "x" * int(rng.lognormvariate(3, 1.5)) for index in range(30_000)] * copies
        lines += ["One line that turns up again and again on every page."] * frequent
        rng.shuffle(lines)
        self.assertAlmostEqual(measured_share(lines, capacity=4096), exact_share(lines), delta=0.03)


if __name__ == "__main__":
    absltest.main()
