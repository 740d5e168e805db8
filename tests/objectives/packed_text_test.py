import numpy as np
from absl.testing import absltest, parameterized

from tests import recipes


def drawn_from_small(data, batch):
    """The share of rows that are rows of the small source."""
    rows = data.batches_of(batch["tokens"].shape[1], 1).sources[1].rows
    own = {row.tobytes() for row in rows.take(range(len(rows)))["tokens"]}
    return np.mean([row.tobytes() in own for row in batch["tokens"]])


class PhasesTest(parameterized.TestCase):
    @parameterized.parameters((0, 0.3), (0.2, 0.5), (0.5, 0.2), (0.3, 0.3), (0.3, 1))
    def test_length_and_mixture_each_change_at_their_own_step(self, long_share, final_share):
        changes = {"train.long_share": long_share, "train.long_factor": 2, "data.final_share": final_share}
        changes |= {"data.weights": "small=1e-6", "data.final_weights": "small=1e6"}
        data = recipes.new_setup("mlm_base", changes).data
        batches = [data.batches_over(10)[step] for step in range(10)]
        long, final = round(10 * long_share), round(10 * final_share)
        self.assertEqual([each["tokens"].shape[1] for each in batches], [48] * (10 - long) + [96] * long)
        shares = [round(drawn_from_small(data, each)) for each in batches]
        self.assertEqual(shares, [0] * (10 - final) + [1] * final)


if __name__ == "__main__":
    absltest.main()
