import dataclasses
import errno
import json
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import safetensors.numpy
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.hub.exporting import export_hf
from mlm.hub.importing import import_model
from mlm.hub.loaded_model import LastRun, LoadedModel
from mlm.models.architecture import Architecture, HeadSpec, masked_lm_head
from mlm.models.model import ModelDef
from mlm.text.tokenizers import load_tokenizer
from tests.hub.references import (
    LABELS,
    VARIANTS,
    VOCABULARY,
    auto_class,
    edit_config,
    random_documents,
    read_tensors,
    save_reference,
    torch,
    transformers,
    write_vocabulary,
)

from tests.hub import peer  # isort: skip  Only after the check that PyTorch is there.


TODAY = Architecture(
    vocab_size=VOCABULARY,
    layers=2,
    width=16,
    heads=2,
    head_width=8,
    ffn_width=24,
    embedding_width=16,
    max_length=48,
)
OLD_BLOCK = {
    "learned_positions": True,
    "relative_positions": "none",
    "norm_place": "post",
    "gated": False,
    **dict.fromkeys(["attention_bias", "norm_bias", "ffn_bias"], True),
}
HISTORY = {
    "config": {"objective": "masked_lm", "init": "/home/me/base", "masking": {"rate": 0.3}},
    "step": 1200,
    "data": {"documents": 7, "tokens": 123456},
    "metrics": {"valid_loss": 2.5, "valid_accuracy": None},
}


def random_weights(architecture, heads):
    random, shapes = np.random.default_rng(0), ModelDef.of(architecture, heads).shapes
    return {
        name: random.normal(name.endswith("scale"), 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


class ExportCase(parameterized.TestCase):
    def setUp(self):
        self.source = Path(self.create_tempdir("source"))
        self.out = Path(self.create_tempdir("exports")) / "out"

    def from_nothing(self, *, tied=True, pad_id=0, **options):
        architecture = dataclasses.replace(TODAY, **options)
        heads = {"masked_lm": masked_lm_head(architecture, tied=tied)}
        write_vocabulary(self.source, pad_id)
        weights, tokenizer = random_weights(architecture, heads), load_tokenizer(self.source)
        return LoadedModel(
            architecture=architecture, heads=heads, weights=weights, tokenizer=tokenizer, history=HISTORY
        )

    def assert_transformers_agrees(self, loaded):
        model, documents = peer.load_strictly(auto_class("masked_lm"), self.out), random_documents()
        inputs, model_def = (
            peer.peer_inputs(model, documents),
            ModelDef.of(loaded.architecture, loaded.heads),
        )

        @jax.jit
        def run(weights, tokens, mask):
            ours = model_def.bind(weights)
            return ours.logits("masked_lm", ours.encoder(tokens, mask))

        tokens, mask = (value.numpy() for value in inputs.values())
        theirs = model(**inputs).logits.detach().numpy()
        np.testing.assert_allclose(run(loaded.weights, tokens, mask)[mask > 0], theirs[mask > 0], atol=1e-4)
        return model


class RoundTripTest(ExportCase):
    @parameterized.parameters(
        *((variant, "generate" if "t5" in variant else "masked_lm") for variant in VARIANTS),
        *(("bert", head) for head in ("", "classify", "next_sentence")),
        ("roberta", "tag"),
        ("distilbert", "answer"),
        ("electra", "replaced"),
        ("deberta_v3", "classify"),
        ("modernbert_wide", "classify"),
        ("t5", "encoder"),
    )
    def test_transformers_gets_back_what_it_saved(self, variant, head):
        original = save_reference(self.source, variant, head)
        loaded = import_model(str(self.source))
        export_hf(loaded, self.out)

        model, inputs = (
            peer.load_strictly(auto_class(head), self.out),
            peer.peer_inputs(original, random_documents()),
        )
        if head == "generate":
            inputs["decoder_input_ids"] = inputs["input_ids"]
        self.assertEqual(model.config.architectures, [type(original).__name__])
        self.assertEqual(model.config.id2label, original.config.id2label)
        torch.testing.assert_close(model(**inputs)[0], original(**inputs)[0], atol=1e-5, rtol=0)
        ids = transformers.AutoTokenizer.from_pretrained(self.out)(
            "Ab, c", add_special_tokens=False
        ).input_ids
        self.assertEqual(ids, loaded.tokenizer.encode("Ab, c").ids)

    @parameterized.parameters(
        (
            "modernbert",
            {"activation": "silu", "norm_epsilon": 1e-2, "rotary_base": 50, "tied": False, "pad_id": 2},
        ),
        ("modernbert", {"window": 3, "global_every": 2, "local_rotary_base": 20, "dropout": 0.2}),
        (
            "bert",
            OLD_BLOCK | {"token_types": 2, "activation": "gelu_tanh", "norm_epsilon": 1e-2, "tied": False},
        ),
        ("electra", OLD_BLOCK | {"token_types": 1, "embedding_width": 8}),
        ("deberta-v2", OLD_BLOCK),
    )
    def test_a_model_from_nothing_becomes_the_family_that_expresses_it(self, model_type, options):
        loaded = self.from_nothing(**options)
        export_hf(loaded, self.out)
        config = self.assert_transformers_agrees(loaded).config
        self.assertEqual((config.model_type, config.pad_token_id), (model_type, loaded.tokenizer.special.pad))

    @parameterized.parameters(("modernbert", False), ("bert", True))
    def test_further_training_loses_no_tensor(self, variant, keeps_its_names):
        save_reference(self.source, variant, "classify")
        edit_config(self.source, _name_or_path="/home/me/model", problem_type="multi_label_classification")
        imported = import_model(str(self.source))
        architecture = dataclasses.replace(
            imported.architecture, vocab_size=VOCABULARY + 3, norm_epsilon=1e-2
        )
        heads = imported.heads | {
            "masked_lm": masked_lm_head(architecture),
            "boundary": HeadSpec(outputs=2, labels=("in", "out")),
        }
        stale = np.ones((VOCABULARY, 16), np.float32)
        unused = {"cls.predictions.decoder.weight": stale, "decoder.weight": stale, "count": np.array(3)}
        weights = random_weights(architecture, heads)
        loaded = dataclasses.replace(
            imported,
            architecture=architecture,
            heads=heads,
            weights=weights,
            unused=unused,
            history=HISTORY,
            last_run=LastRun(["masked_lm"], 16, 16, {}),
        )
        export_hf(loaded, self.out)

        again, config = import_model(str(self.out)), self.assert_transformers_agrees(loaded).config
        self.assertEqual((again.heads, again.heads["classify"].labels), (heads, LABELS))
        np.testing.assert_equal(jax.device_get(again.weights), weights)
        np.testing.assert_equal(again.unused, unused)
        self.assertEqual("classifier.weight" in read_tensors(self.out), keeps_its_names)
        self.assertEqual(config.problem_type, "multi_label_classification")
        self.assertNotIn("/home/me", (self.out / "config.json").read_text())

    def test_heads_that_were_trained_apart_keep_their_own_poolers(self):
        save_reference(self.source, "bert", "classify")
        imported = import_model(str(self.source))
        heads = imported.heads | {
            "pooler": dataclasses.replace(imported.heads["classify"], outputs=0, labels=())
        }
        weights = random_weights(imported.architecture, heads)
        export_hf(dataclasses.replace(imported, heads=heads, weights=weights), self.out)
        np.testing.assert_equal(jax.device_get(import_model(str(self.out)).weights), weights)
        pooler = read_tensors(self.out)["bert.pooler.dense.bias"]
        np.testing.assert_array_equal(pooler, weights["heads.classify.dense.bias"])

    def test_the_card_tells_the_recipe_and_keeps_paths_and_markup_out(self):
        loaded = dataclasses.replace(self.from_nothing(), origin={"source": "x\n---\n<b>[a](b)"})
        export_hf(loaded, self.out)
        card = (self.out / "README.md").read_text()
        self.assertContainsInOrder(
            ["fill-mask", "AutoModelForMaskedLM", "30%", "1,200", "123,456", "2.500"], card
        )
        self.assertNotRegex(card, r"/home/me|<b>|[^\\]\[a|base_model|None")
        self.assertEqual(card.splitlines().count("---"), 2)
        self.assertLen({file.stat().st_mode for file in self.out.iterdir()}, 1)


class RefusalsTest(ExportCase):
    def assert_refused(self, loaded, pattern):
        with self.assertRaisesRegex(UserError, pattern):
            export_hf(loaded, self.out)
        self.assertEmpty(list(self.out.parent.iterdir()))

    @parameterized.parameters(
        ({"norm": "rms"}, r"modernbert, differs in model.norm=rms \(it has layer\)\.$"),
        ({"gated": False, "head_width": 4}, "modernbert, differs in model.head_width=4 .* model.gated=False"),
        (
            OLD_BLOCK | {"token_types": 1, "position_offset": 2},
            "roberta, differs in the padding id, 0|position_offset",
        ),
    )
    def test_an_architecture_that_no_family_has(self, options, message):
        self.assert_refused(self.from_nothing(**options), message)

    def test_a_full_disk(self):
        loaded = self.from_nothing()
        full = safetensors.SafetensorError("No space left on device")
        with mock.patch.object(safetensors.numpy, "save_file", side_effect=full):
            self.assert_refused(loaded, "cannot write .*out: No space left")
        with mock.patch.object(
            Path, "write_text", side_effect=OSError(errno.ENOSPC, "No space left on device")
        ):
            self.assert_refused(loaded, "cannot write .*: No space left")

    def test_weights_that_do_not_read_back(self):
        save = safetensors.numpy.save_file

        def spoil(tensors, *args, **options):
            save(tensors | {"decoder.bias": -tensors["decoder.bias"]}, *args, **options)

        with mock.patch.object(safetensors.numpy, "save_file", spoil):
            self.assert_refused(self.from_nothing(), "heads.masked_lm.bias differs")

    def test_a_directory_in_use_is_left_alone_and_an_empty_one_is_filled(self):
        loaded = self.from_nothing()
        self.out.mkdir()
        export_hf(loaded, self.out)
        edit_config(self.out, mine=True)
        for out in (self.out, self.out / "config.json"):
            with self.assertRaisesRegex(UserError, "already exists"):
                export_hf(loaded, out)
        self.assertTrue(json.loads((self.out / "config.json").read_text())["mine"])


if __name__ == "__main__":
    absltest.main()
