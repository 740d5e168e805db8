"""What a user's block must survive.

Its own checks are in `tests/models/block_check_test.py`, and it is sharded in `layouts_test.py`.
"""

import functools
import json
import shutil
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.config import override
from tests import toy_run
from tests.marks import slow
from tests.models import custom_blocks
from tests.models.custom_blocks import named

SMALL = {"model.width": 16, "model.heads": 2, "model.ffn_width": 24, "model.layers": 2, "model.dropout": 0.1}
BRIEF = SMALL | {"model.block": named("Awkward"), "train.steps": 4, "checkpoint.every": 2}


@functools.cache
def trained():
    """Under Muon, from an informed start, with gradient accumulation."""
    changes = BRIEF | {"train.micro_batch": 8}
    return mlm.train(toy_run.config(changes), workdir := toy_run.scratch()), workdir, changes


def train(name, changes):
    override(config := mlm.load_config(name), {key: str(value) for key, value in changes.items()})
    return mlm.train(config, toy_run.scratch())


def planned(changes):
    result = toy_run.command("plan", *toy_run.flags(SMALL | changes), "--device=a100-40gb", "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


class CustomBlockTest(parameterized.TestCase):
    def test_a_resumed_run_ends_on_the_same_bits(self):
        model, workdir, changes = trained()
        shutil.rmtree((copy := shutil.copytree(workdir, toy_run.scratch() / "run")) / "checkpoints" / "4")
        resumed = mlm.train(toy_run.config(changes), copy)
        np.testing.assert_equal(*jax.device_get([resumed.loaded.weights, model.loaded.weights]))

    def test_no_first_weight_is_weakly_typed_so_the_step_compiles_once(self):
        weights = mlm.Experiment.of(toy_run.config(BRIEF)).first_weights()
        self.assertEmpty([name for name, array in weights.items() if array.weak_type])

    def test_its_own_weights_learn_and_its_attention_starts_local_and_can_be_read(self):
        model = trained()[0]
        self.assertNotEqual(model.loaded.weights["encoder.blocks.0.gain"], 0.5)
        (found,) = model.encode(["the cat meows on green grass ."], attentions=True)
        self.assertGreater(np.diagonal(found.attentions[1][0], 1).mean(), 0.5)

    @parameterized.parameters("hf", "onnx")
    def test_it_is_never_exported(self, kind):
        with self.assertRaisesRegex(mlm.UserError, "block is .*Awkward, which neither"):
            trained()[0].export(out := toy_run.scratch() / "out", format=kind)
        self.assertFalse(out.exists())
        self.assertNotIn("export", repr(trained()[0]))

    def test_a_class_that_has_lost_a_weight_since_is_refused(self):
        class Edited(custom_blocks.Awkward):
            def __init__(self, factory, index):
                super().__init__(factory, index)
                self.ffn = None

        workdir = trained()[1]
        self.enter_context(mock.patch.object(custom_blocks, "Awkward", Edited))
        with self.assertRaisesRegex(mlm.UserError, "blocks.1.ffn.down.kernel is not as it was in training"):
            mlm.load(workdir, trust_code=True)

    @slow
    def test_it_is_fine_tuned_with_adamw(self):
        model = train("classify", {"init": trained()[1], "trust_code": True, "train.steps": 2})
        self.assertEqual(model.architecture.block, named("Awkward"))
        self.assertIn(next(model.predict(["the cat"])).label, model.loaded.heads["classify"].labels)

    @slow
    def test_it_teaches_its_attention_to_a_student_of_the_same_block(self):
        text = {key: value for key, value in toy_run.settings().items() if key.startswith("data.")}
        changes = {"teacher": trained()[1], "trust_code": True, "train.steps": 2, "distil.attention": 1}
        student = train("distilbert", text | changes)
        self.assertEqual((student.architecture.block, student.architecture.layers), (named("Awkward"), 1))
        self.assertBetween(student.metrics["valid_attention_loss"], 1e-6, np.inf)

    @slow
    def test_without_attention_it_serves_as_electras_generator_and_has_no_attention_to_show(self):
        model = train(
            "electra:tiny", toy_run.settings(BRIEF | {"model.block": named("Mixer"), "model.layers": 1})
        )
        self.assertIn("encoder.blocks.0.taps.kernel", model.generator_model.loaded.weights)
        self.assertLen(model.fill("the [MASK] barks")[0], 5)
        self.assertLen(model.encode(["the cat"], hidden_states=True)[0].hidden_states, 2)
        with self.assertRaisesRegex(mlm.UserError, "calls no SelfAttention"):
            model.encode(["the cat"], attentions=True)

    def test_plan_counts_the_blocks_own_products_and_weights(self):
        shipped, own = (
            planned({"model.block": block}) for block in ("mlm.models.encoder:Block", named("Awkward"))
        )
        tokens, width, ffn_width = 16 * 16, 16, 24
        more = (
            2 * width * width - 3 * width * ffn_width
        )  # Two convolutions, and one feed-forward layer fewer.
        self.assertEqual(own["flops_per_step"] - shipped["flops_per_step"], 6 * tokens * more)
        self.assertLess(own["memory"]["weights"], shipped["memory"]["weights"])


if __name__ == "__main__":
    absltest.main()
