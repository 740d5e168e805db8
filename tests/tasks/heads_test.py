import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.hub.exporting import export_hf
from mlm.hub.importing import import_model
from mlm.hub.loaded_model import LastRun
from mlm.models.model import ModelDef
from mlm.tasks.embed.objective import MEAN_POOLED
from mlm.tasks.heads import task_head
from tests.hub.references import auto_class, edit_config, random_documents, save_reference, torch
from tests.marks import slow

from tests.hub import peer  # isort: skip  Only after the check that PyTorch is there.

LABELS = {"classify": ("no", "yes", "perhaps", "<b>"), "tag": ("O", "B-X"), "answer": ()}


def fine_tuned(loaded, name, labels=None, **options):
    """As a run leaves it: the new head has moved away from any weights that it started from."""
    spec, _ = task_head(loaded, name, LABELS[name] if labels is None else labels)
    heads = loaded.heads | {name: dataclasses.replace(spec, **options)}
    random = np.random.default_rng(0)
    weights = {
        key: random.normal(0, 0.3, shape).astype(np.float32)
        if key.startswith(f"heads.{name}.")
        else loaded.weights[key]
        for key, shape in ModelDef.of(loaded.architecture, heads).shapes.items()
    }
    history = {
        "config": {"objective": name, "masking": {"rate": 0.15}},
        "unit": "examples",
        "metrics": {"valid_loss": 0.5, "valid_f1": 0.875},
    }
    return dataclasses.replace(
        loaded, heads=heads, weights=weights, history=history, last_run=LastRun([name], 16, 16, {})
    )


class TaskHeadsTest(parameterized.TestCase):
    def setUp(self):
        self.source, self.out = Path(self.create_tempdir("source")), Path(self.create_tempdir("out"))

    def imported(self, variant, head):
        save_reference(self.source, variant, head)
        return import_model(str(self.source), on_host=True)

    @parameterized.parameters("classify", "tag", "answer", "embed", "generate", "aside")
    def test_an_export_remembers_how_the_data_was_read(self, name):
        usage = {"reading": (("column", "text_en"), ("labels", "b,a")), "prefix": "p: ", "length": 16}
        loaded = self.imported(*(("t5", "generate") if name in ("generate", "aside") else ("bert", "")))
        if name in ("embed", "generate"):
            heads = {name: dataclasses.replace(loaded.heads.get(name, MEAN_POOLED), **usage)}
            loaded = dataclasses.replace(loaded, heads=loaded.heads | heads)
        elif name == "aside":  # T5 has no class for it.
            loaded = fine_tuned(loaded, name := "classify", **usage)
        else:
            loaded = fine_tuned(loaded, name, **usage)
        export_hf(loaded, self.out)
        self.assertEqual(import_model(str(self.out), on_host=True).heads[name], loaded.heads[name])

    def assert_exports_to_its_class(self, variant, earlier, name):
        loaded = fine_tuned(self.imported(variant, earlier), name)
        export_hf(loaded, self.out)
        model = peer.load_strictly(auto_class(name), self.out)
        inputs = peer.peer_inputs(model, random_documents())
        with torch.no_grad():
            hidden, theirs = model.base_model(**inputs).last_hidden_state, model(**inputs)
        model_def = ModelDef.of(loaded.architecture, loaded.heads)
        ours = jax.jit(lambda weights, *states: model_def.bind(weights).logits(name, *states))(
            loaded.weights, hidden.numpy(), inputs["attention_mask"].numpy()
        )
        logits = [theirs.start_logits, theirs.end_logits] if name == "answer" else [theirs.logits]
        np.testing.assert_allclose(ours, torch.stack(logits, -1).squeeze(-1), atol=1e-4)
        self.assertEqual(model.config.architectures, [type(model).__name__])
        if LABELS[name]:
            self.assertEqual(tuple(model.config.id2label.values()), LABELS[name])

    @parameterized.parameters(("bert", "pretraining", "classify"), ("distilbert", "tag", "answer"))
    def test_the_trained_head_picks_the_class_whatever_was_carried_along(self, variant, earlier, name):
        self.assert_exports_to_its_class(variant, earlier, name)

    @parameterized.parameters(
        ("roberta", "masked_lm", "classify"),
        ("roberta", "classify", "tag"),
        ("electra", "replaced", "classify"),
        ("electra", "replaced", "answer"),
        ("deberta", "tag", "classify"),
        ("deberta_v3", "masked_lm", "classify"),
        ("deberta_v3", "masked_lm", "tag"),
        *(("modernbert", "masked_lm", name) for name in LABELS),
        ("modernbert_wide", "classify", "answer"),
    )
    @slow
    def test_every_family_exports_its_tasks(self, variant, earlier, name):
        self.assert_exports_to_its_class(variant, earlier, name)

    @parameterized.parameters(
        ("bert", "pretraining", "classify", "bert.pooler.dense", 2),
        ("bert", "", "classify", "bert.pooler.dense", 2),
        ("modernbert", "masked_lm", "tag", "head.dense", 2),
        ("roberta", "", "classify", "classifier.dense", 0),
    )
    def test_a_head_starts_from_the_layers_that_transformers_keeps(self, variant, earlier, name, dense, kept):
        _, start = task_head(self.imported(variant, earlier), name, LABELS[name])
        model, report = auto_class(name).from_pretrained(self.source, output_loading_info=True)
        self.assertLen(start, kept)
        self.assertEqual(f"{dense}.weight" in report["missing_keys"], not kept)
        if kept:
            theirs = model.get_submodule(dense).weight.detach().T
            np.testing.assert_array_equal(start[f"heads.{name}.dense.kernel"], theirs)

    @parameterized.parameters(
        (("a", "b"), False, "single_label_classification"),
        (("a", "b"), True, "multi_label_classification"),
        (("score",), False, "regression"),
    )
    def test_the_kind_of_problem_and_the_inputs_survive_an_export(self, labels, many, problem):
        save_reference(self.source, "bert", "classify", problem_type="multi_label_classification")
        start = import_model(str(self.source), on_host=True)
        self.assertTrue(start.heads["classify"].multi_label)
        self.assertFalse(task_head(start, "classify", labels)[0].multi_label)
        loaded = fine_tuned(start, "classify", labels, multi_label=many, length=24, prefix="é: ", pair=True)
        export_hf(loaded, self.out)
        self.assertEqual(json.loads((self.out / "config.json").read_text())["problem_type"], problem)
        self.assertEqual(import_model(str(self.out), on_host=True).heads, loaded.heads)

    def test_several_numbers_are_not_taken_for_classes(self):
        save_reference(self.source, "bert", "classify")
        edit_config(self.source, problem_type="regression")
        with self.assertRaisesRegex(UserError, "config.json: problem_type=regression"):
            import_model(str(self.source))

    def test_a_family_without_the_head_exports_it_aside_and_says_so(self):
        loaded = fine_tuned(self.imported("t5", "generate"), "classify")
        with self.assertLogs("mlm", "WARNING") as logs:
            export_hf(loaded, self.out)
        self.assertIn("without the classify head", logs.output[0])
        self.assertEqual(import_model(str(self.out), on_host=True).heads, loaded.heads)
        peer.load_strictly(auto_class("encoder"), self.out)

    def test_how_a_model_is_to_write_survives_an_export(self):
        loaded = self.imported("t5", "generate")
        heads = {"generate": dataclasses.replace(loaded.heads["generate"], prefix="sum: ", output_length=9)}
        export_hf(dataclasses.replace(loaded, heads=heads), self.out)
        self.assertEqual(import_model(str(self.out), on_host=True).heads, heads)

    def test_the_card_tells_the_task_and_not_the_masking(self):
        export_hf(fine_tuned(self.imported("bert", "masked_lm"), "classify"), self.out)
        card = (self.out / "README.md").read_text()
        self.assertContainsInOrder(["text-classification", "no, yes, perhaps", "F1 | 87.5%"], card)
        self.assertNotRegex(card, "tokens masked|<b>")


if __name__ == "__main__":
    absltest.main()
