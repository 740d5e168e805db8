import dataclasses
import re
import sys
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.config import architecture_of, resolve
from mlm.errors import UserError
from mlm.hub.exporting import export_hf
from tests import recipes, toy_run
from tests.marks import slow


@slow
class CombinationsTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("spans_and_detection", "electra", {"masking.unit": "span"}),
        ("detection_on_todays_block", "modernbert", {"objective": "replaced_tokens"}),
        (
            "words_on_t5s_encoder",
            "t5",
            {"objective": "masked_lm", "model.decoder": 0, "masking.unit": "word"},
        ),
        ("mask_decoder_on_a_local_layer", "modernbert", {"heads.mask_decoder": 1, "loss.span_boundary": 1}),
        ("mbert", "bert", {"data.alpha": 0.7, "data.valid": None}),
    )
    def test_parts_combine(self, name, changes):
        setup = recipes.new_setup(name, changes | {"tokenizer.size": None})
        batch = jax.device_put(recipes.corrupt(setup.objective, setup.data.batches[0]))
        terms = jax.jit(lambda w: setup.objective.terms(setup.model_def.bind(w), batch, None))(
            setup.first_weights()
        )
        means = setup.objective.means(jax.device_get(terms))
        self.assertTrue(all(0 < means[term] < 10 for term in setup.objective.loss_weights), means)

    @parameterized.parameters(
        ("spanbert", {"objective": "replaced_tokens"}, "set loss.span_boundary=0"),
        ("mlm_base", {"loss.next_sentence": 1}, "set model.token_types=2"),
        ("mlm_base", {"objective": "span_corruption"}, "needs a decoder"),
        ("mlm_base", {"model.decoder": 1}, "needs model.relative_positions=buckets"),
        ("t5", {"objective": "masked_lm"}, "decoder untrained"),
        ("t5", {"masking.unit": "word"}, "cuts its own spans"),
        ("t5", {"masking.final_rate": 0.05}, "cannot follow masking.final_rate"),
        ("t5", {"data.length": 2048}, "114 spans, and the tokenizer has 100"),
        ("deberta", {"model.window": 8}, "does not combine with disentangled"),
        ("bert", {"model.max_length": 64, "train.long_share": 0.1}, "train.long_factor=384 is beyond"),
        ("bert", {"data.sentences": 0.5}, "set data.sentences=0"),
        ("t5", {"data.sentences": 0.5}, "set data.sentences=0"),
        ("mlm_fast", {"objective": "replaced_tokens"}, "set loss.duplicates=0"),
        ("deberta", {"loss.duplicates": 1}, "set loss.duplicates=0"),
        ("mlm_base", {"data.final_weights": "smal=2"}, "data.final_weights names 'smal'"),
        ("multilingual", {"data.weights": "smal=2"}, "did you mean small"),
    )
    def test_what_cannot_work_is_refused_with_the_reason(self, name, changes, reason):
        with self.assertRaisesRegex(UserError, reason):
            recipes.new_setup(name, changes)

    def test_a_run_from_another_recipe_exports_what_it_trained_and_remembers_that(self):
        start = recipes.trained("bert")[0]
        setup = recipes.new_setup("electra", {"init": start})
        loaded = dataclasses.replace(
            setup.start,
            heads=setup.start.heads | setup.heads,
            weights=setup.start.weights | setup.first_weights(),
            last_run=dataclasses.replace(setup.start.last_run, heads=list(setup.heads)),
        )
        export_hf(loaded, out := toy_run.scratch())
        self.assertIn("ElectraForPreTraining", (out / "config.json").read_text())
        again = mlm.load(out).loaded
        self.assertCountEqual(again.current_heads, ["generator", "replaced"])
        self.assertLess(again.for_masks().architecture.width, again.architecture.width)

    def test_heads_from_init_are_checked_against_the_config_before_training(self):
        with self.assertRaisesRegex(UserError, "rows of 768 are beyond the 512 positions"):
            recipes.new_setup("modernbert", {"init": recipes.trained("deberta")[0], "train.long_factor": 16})
        electra = recipes.trained("electra")[0]
        with self.assertLogs("mlm", "WARNING") as logs:
            recipes.new_setup("deberta_v3", {"init": electra})
        self.assertRegex("\n".join(logs.output), "generator head follows init.*own_embeddings=False")

    def test_robertas_positions_follow_the_tokenizers_padding_id(self):
        self.assertEqual(
            architecture_of(resolve(mlm.load_config("roberta")), 100, pad_id=1).position_offset, 2
        )

    def test_the_masking_rate_follows_its_schedule_and_is_fixed_on_held_out_text(self):
        setup = recipes.new_setup("mlm_base", {"masking.rate": 0.1, "masking.final_rate": 0.4})
        rows = setup.data.rows.take(np.arange(500) % 20)
        text = setup.start.tokenizer.is_text[rows["tokens"]].sum()
        rates = [
            recipes.corrupt(setup.objective, rows, progress=p)["counted"].sum() / text
            for p in (0.0, 0.5, 1.0, None)
        ]
        np.testing.assert_allclose(rates, [0.1, 0.25, 0.4, 0.4], atol=0.003)
        self.assertEqual(recipes.setup("modernbert").objective.rate_at(None), 0.15)

    def test_the_long_phase_has_as_many_tokens_a_step_and_the_same_text_held_out(self):
        setup = recipes.setup("modernbert")
        shapes = [setup.data.batches_over(20)[step]["tokens"].shape for step in (0, 16, 17, 19)]
        self.assertEqual(shapes, [(8, 48), (8, 48), (4, 96), (4, 96)])
        self.assertEqual(setup.start.architecture.max_length, 96)

        def text(rows, indices):
            return {
                at for index in indices for part in rows.parts(index) for at in range(part.start, part.stop)
            }

        (source,), (long,) = setup.data.sources, setup.data.phases[1].batches.sources
        trained = text(long.rows, long.indices(np.arange(len(long))))
        self.assertNoCommonElements(trained, text(source.valid.rows, source.valid.indices))

    def test_sources_are_drawn_by_their_size_to_the_power_alpha(self):
        data = recipes.setup("multilingual").data
        large, small = (len(source.rows.store.tokens) ** 0.3 for source in data.sources)
        drawn = sum(len(data.batches.indices(step).get(1, [])) for step in range(100))
        self.assertAlmostEqual(drawn / 800, small / (large + small), delta=0.005)

    def test_sentinels_keep_their_ids_when_words_are_added(self):
        tokenizer = recipes.setup("t5").start.tokenizer
        self.assertEqual(
            tokenizer.sentinels.tolist(), list(range(tokenizer.size - 1, tokenizer.size - 101, -1))
        )
        grown = recipes.new_setup(
            "t5", {"init": recipes.trained("t5")[0], "tokenizer.add_words": "stent,graft"}
        )
        self.assertEqual(grown.start.tokenizer.size, tokenizer.size + 2)
        targets = recipes.corrupt(grown.objective, grown.data.batches[0])["targets"]
        np.testing.assert_array_equal(targets[:, 0], tokenizer.size - 1)

    def test_the_objective_in_the_docs_trains_from_outside_the_package(self):
        page = (toy_run.ROOT / "docs/how-to/new_objective.md").read_text()
        (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
        self.assertLess(len(code.splitlines()), 50)
        (file := toy_run.scratch() / "shuffled.py").write_text(code)
        flags = [f"--config={file}:tiny", *recipes.flags("mlm_base")[1:], f"--workdir={file.parent}/run"]
        with mock.patch.object(sys, "path", list(sys.path)):
            result = toy_run.command(*flags)
        self.assertEqual(result.status, 0, result.err)
        self.assertBetween(toy_run.metrics(file.parent / "run")[-1]["valid_loss"], 0.01, 0.69)
        self.assertEqual(list(mlm.load(file.parent / "run").loaded.heads), ["moved"])


if __name__ == "__main__":
    absltest.main()
