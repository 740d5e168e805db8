import numpy as np
import optax
from absl.testing import absltest, parameterized

import mlm
from mlm.optim.schedule import learning_rate


def squared(share):
    return (1 - share) ** 2


def train_settings(shape, warmup=0.0):
    return mlm.Config({"learning_rate": 0.5, "warmup": warmup, "decay": 1.0, "decay_shape": shape})


class ScheduleTest(parameterized.TestCase):
    @parameterized.parameters(
        ("t5", [0, 10_000, 40_000], [1, 1, 0.5]),
        ("modernbert", [2_999, 6_000, 85_000, 88_750], [0.5, 1, 1, 0.5]),
    )
    def test_schedules_have_their_papers_shape(self, name, steps, expected):
        settings = mlm.load_config(name).train
        settings.learning_rate = 1.0
        np.testing.assert_allclose([learning_rate(step, 100_000, settings) for step in steps], expected)

    @parameterized.parameters(
        ("cosine", optax.cosine_decay_schedule(0.5, 20)),
        ("tests.optim.schedule_test:squared", optax.polynomial_schedule(0.5, 0, 2, 20)),
    )
    def test_a_shape_gives_the_rates_of_optaxs_schedule(self, shape, schedule):
        rates = [learning_rate(step, 20, train_settings(shape)) for step in range(20)]
        np.testing.assert_allclose(rates, schedule(np.arange(20)), atol=1e-7)

    def test_from_a_later_start_the_rates_are_those_of_a_run_of_the_remaining_steps(self):
        settings = train_settings("linear", warmup=0.2)
        extended = [learning_rate(step, 50, settings, start=30) for step in range(30, 50)]
        self.assertEqual(extended, [learning_rate(step, 20, settings) for step in range(20)])

    def test_a_negative_factor_is_refused(self):
        with self.assertRaisesRegex(mlm.UserError, "train.decay_shape=operator:neg gave -0.5 at 0.5"):
            learning_rate(10, 20, train_settings("operator:neg"))


if __name__ == "__main__":
    absltest.main()
