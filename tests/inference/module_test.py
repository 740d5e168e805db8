import jax
import numpy as np
from absl.testing import absltest
from flax import nnx

import mlm
from tests import toy_run

TEXT = "the cat [MASK] on"


class ChangesTest(absltest.TestCase):
    def setUp(self):
        self.model = mlm.load(toy_run.unbroken()[0])

    def test_each_change_reaches_fill_even_after_it_was_used_and_then_an_export(self):
        bias = self.model.model.heads["masked_lm"].bias
        *_, second, first = (each.id for each in self.model.fill(TEXT)[0])
        bias[first] += 50
        self.assertEqual(self.model.fill(TEXT)[0][0].id, first)
        bias.set_value(100.0 * (np.arange(bias.size) == second))
        self.model.export(out := toy_run.scratch())
        self.assertEqual(mlm.load(out).fill(TEXT)[0][0].id, second)
        self.assertEmpty(self.model.metrics)

    def test_vectors_follow_an_update_but_an_open_index_keeps_its_weights(self):
        (corpus := toy_run.scratch() / "corpus.txt").write_text("the cat meows\nred clay\n")
        module = self.model.model
        index, before = self.model.index(corpus), self.model.embed(["red clay"])
        hits = list(index.search(["red clay"]))
        nnx.update(module, jax.tree.map(lambda x: -np.asarray(x), nnx.state(module)))
        self.assertGreater(np.abs(self.model.embed(["red clay"]) - before).max(), 0.01)
        self.assertEqual(list(index.search(["red clay"])), hits)
        with self.assertRaisesRegex(mlm.UserError, "made by another model"):
            self.model.index(path=index.path)

    def test_looking_changes_nothing(self):
        before = self.model.loaded
        self.model.model.eval()
        self.assertIs(self.model.loaded, before)

    def test_another_architecture_is_refused(self):
        self.model.model.heads["mine"] = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        with self.assertRaisesRegex(mlm.UserError, "heads.mine was added"):
            self.model.fill(TEXT)


if __name__ == "__main__":
    absltest.main()
