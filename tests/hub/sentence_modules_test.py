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
from mlm.models.architecture import HeadSpec
from mlm.models.model import ModelDef
from tests.hub.references import save_reference, torch
from tests.marks import needs_module, slow

TEXTS = ["ab c", "the ferry is late, and this text is cut short", "x"]
OLD_LAYOUT = {
    "modules.json": [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(
            [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
        )
    ],
    "sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": False},
    "1_Pooling/config.json": {
        "word_embedding_dimension": 16,
        "pooling_mode_cls_token": False,
        "pooling_mode_max_tokens": True,
    },
}


def our_vectors(loaded, texts):
    spec, special = loaded.heads["embed"], loaded.tokenizer.special
    tokens = np.full((len(texts), spec.length), special.pad)
    for row, text in zip(tokens, texts, strict=True):
        ids = [
            special.start,
            *loaded.tokenizer.encode(spec.prefix + text).ids[: spec.length - 2],
            special.end,
        ]
        row[: len(ids)] = ids

    def run(weights, tokens, segments):
        model = ModelDef.of(loaded.architecture, loaded.heads).bind(weights)
        return model.logits("embed", model.encoder(tokens, segments), segments)

    return jax.jit(run)(loaded.weights, tokens, (tokens != special.pad).astype(np.int32))


class ModulesCase(parameterized.TestCase):
    def setUp(self):
        self.source, self.out = Path(self.create_tempdir("source")), Path(self.create_tempdir("out"))
        save_reference(self.source, "bert", "")

    def write(self, changes=()):
        for name, value in (OLD_LAYOUT | dict(changes)).items():
            (self.source / name).parent.mkdir(exist_ok=True)
            (self.source / name).write_text(json.dumps(value))


@slow
class ReferenceTest(ModulesCase):
    def setUp(self):
        super().setUp()
        self.library = needs_module("sentence_transformers")

    def assert_agrees_both_ways(self, directory):
        loaded = import_model(str(directory))
        export_hf(loaded, self.out)
        for path in (directory, self.out):
            theirs = self.library.SentenceTransformer(str(path), device="cpu", local_files_only=True)
            np.testing.assert_allclose(our_vectors(loaded, TEXTS), theirs.encode_query(TEXTS), atol=1e-5)

    def test_the_older_layout(self):
        self.write()
        self.assert_agrees_both_ways(self.source)

    @parameterized.parameters(("cls", "Tanh", True, False), ("mean", "Identity", False, True))
    def test_the_newer_layout_with_a_dense_layer_and_a_prompt(self, pooling, activation, bias, normalise):
        from sentence_transformers.sentence_transformer import modules

        torch.manual_seed(0)
        stack = [
            modules.Transformer(str(self.source), max_seq_length=20),
            modules.Pooling(16, pooling),
            modules.Dense(16, 6, bias, getattr(torch.nn, activation)()),
            *[modules.Normalize()] * normalise,
        ]
        saved = Path(self.create_tempdir("saved"))
        model = self.library.SentenceTransformer(modules=stack, prompts={"query": "q "}, device="cpu")
        model.save(str(saved), create_model_card=False)
        self.assert_agrees_both_ways(saved)


class ModulesTest(ModulesCase):
    def test_they_become_a_head_that_survives_an_export(self):
        self.write({"config_sentence_transformers.json": {"prompts": {"query": "q: ", "document": ""}}})
        loaded = import_model(str(self.source))
        expected = HeadSpec(outputs=0, pooling="max", unit_length=True, length=20, prefix="q: ")
        self.assertEqual(loaded.heads["embed"], expected)
        export_hf(loaded, self.out)
        self.assertEqual(import_model(str(self.out)).heads, loaded.heads)
        self.assertIn("SentenceTransformer(path)", (self.out / "README.md").read_text())

    def test_a_head_that_training_left_behind_is_kept_but_not_offered(self):
        self.write()
        loaded = dataclasses.replace(import_model(str(self.source)), last_run=LastRun([], 16, 16, {}))
        export_hf(loaded, self.out)
        self.assertFalse((self.out / "modules.json").exists())
        self.assertEqual(import_model(str(self.out)).heads, loaded.heads)

    def test_a_pair_model_that_lists_only_its_encoder_has_no_such_head(self):
        self.write({"modules.json": OLD_LAYOUT["modules.json"][:1]})
        self.assertNotIn("embed", import_model(str(self.source)).heads)

    @parameterized.parameters(
        ("1_Pooling/config.json", {"pooling_mode": "lasttoken"}, "lasttoken.* cls, mean, max.* without its"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, r"cls\+mean"),
        ("1_Pooling/config.json", {"pooling_mode_weightedmean_tokens": True}, "weightedmean"),
        ("1_Pooling/config.json", [], "wrong kind"),
        ("modules.json", OLD_LAYOUT["modules.json"][::2], "Transformer, Normalize are not supported"),
        ("modules.json", [{"type": "mine.Transformer"}], "mine.Transformer"),
        ("modules.json", [each | {"path": "../a"} for each in OLD_LAYOUT["modules.json"]], "not a folder"),
        ("modules.json", [{}], "lacks the entry 'type'"),
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
    )
    def test_what_cannot_be_followed_is_refused(self, file, value, message):
        self.write({file: value})
        with self.assertRaisesRegex(UserError, f"{file}.*{message}"):
            import_model(str(self.source))


if __name__ == "__main__":
    absltest.main()
