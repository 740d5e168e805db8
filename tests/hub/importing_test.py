import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.hub.importing import import_model
from tests.hub.references import (
    edit_config,
    read_tensors,
    save_reference,
    torch,
    write_tensors,
    write_vocabulary,
)

QUERY = "bert.encoder.layer.1.attention.self.query.weight"


class ImportCase(parameterized.TestCase):
    def setUp(self):
        self.directory = Path(self.create_tempdir("model"))

    def load(self):
        return import_model(str(self.directory))

    def rename(self, change):
        write_tensors(
            self.directory, {change(name): value for name, value in read_tensors(self.directory).items()}
        )

    def remove(self, *beginnings):
        tensors = read_tensors(self.directory)
        write_tensors(
            self.directory, {name: tensors[name] for name in tensors if not name.startswith(beginnings)}
        )

    def assert_loads_as(self, expected):
        loaded = self.load()
        self.assertEqual((loaded.architecture, loaded.heads), (expected.architecture, expected.heads))
        self.assertEmpty(loaded.unused)
        np.testing.assert_equal(
            *({name: np.asarray(w) for name, w in s.weights.items()} for s in (loaded, expected))
        )

    def assert_refused(self, pattern):
        with self.assertRaisesRegex(UserError, pattern):
            self.load()


class FormatsTest(ImportCase):
    def test_older_names_load(self):
        save_reference(self.directory, head="pretraining")
        expected = self.load()
        self.assertCountEqual(expected.heads, ["masked_lm", "next_sentence"])
        self.rename(lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"))
        self.rename(
            lambda name: name.removeprefix("bert.").replace("predictions.bias", "predictions.decoder.bias")
        )
        edit_config(self.directory, "model_type", "architectures", "layer_norm_eps")
        self.assert_loads_as(expected)

    @parameterized.parameters("roberta", "deberta_v3")
    def test_a_config_without_a_model_type_is_known_by_its_class(self, variant):
        save_reference(self.directory, variant)
        expected = self.load()
        edit_config(self.directory, "model_type")
        self.assert_loads_as(expected)

    def test_modernbert_loads_from_the_config_of_transformers_4(self):
        save_reference(self.directory, "modernbert", global_rope_theta=500.0, local_rope_theta=20.0)
        expected = self.load()
        edit_config(
            self.directory, "rope_parameters", "layer_types", global_rope_theta=500, local_rope_theta=20
        )
        self.assert_loads_as(expected)
        self.assertEqual(expected.architecture.rotary_base, 500)

    def test_shards_load(self):
        model = save_reference(self.directory)
        expected = self.load()
        (self.directory / "model.safetensors").unlink()
        model.save_pretrained(self.directory, max_shard_size="8KB")
        self.assertGreater(len(list(self.directory.glob("*.safetensors"))), 2)
        self.assert_loads_as(expected)

    @parameterized.parameters(("bert", "masked_lm", False), ("t5", "generate", True))
    def test_a_torch_file_loads_without_its_tied_copies_and_buffers(self, variant, head, zipped):
        tensors = save_reference(self.directory, variant, head).state_dict()
        expected = self.load()
        (self.directory / "model.safetensors").unlink()
        tensors["bert.embeddings.position_ids"] = torch.arange(48)[None]
        torch.save(tensors, self.directory / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
        self.assert_loads_as(expected)

    @parameterized.parameters(np.float16, ml_dtypes.bfloat16)
    def test_half_precision_becomes_float32(self, dtype):
        save_reference(self.directory)
        halved = {name: tensor.astype(dtype) for name, tensor in read_tensors(self.directory).items()}
        write_tensors(self.directory, halved)
        query = self.load().weights["encoder.blocks.1.attention.query.kernel"]
        np.testing.assert_array_equal(query, halved[QUERY].astype(np.float32).T, strict=True)

    def test_only_heads_with_weights_appear_and_the_rest_is_listed_as_unused(self):
        save_reference(self.directory, head="pretraining")
        self.remove("cls.")
        write_tensors(self.directory, read_tensors(self.directory) | {"span.weight": np.ones(3, np.float32)})
        with self.assertLogs("mlm") as logs:
            loaded = self.load()
        self.assertEqual((list(loaded.heads), list(loaded.unused)), (["pooler"], ["span.weight"]))
        self.assertEqual(loaded.origin["source"], "model")
        self.assertRegex("\n".join(logs.output), r"heads: pooler\.\n.*Unused.*span\.weight")

    def test_a_classifier_of_unknown_kind_is_not_guessed_at(self):
        save_reference(self.directory, head="classify")
        edit_config(self.directory, "architectures")
        self.assertCountEqual(self.load().unused, ["classifier.weight", "classifier.bias"])

    def test_import_and_export_need_neither_pytorch_nor_transformers_and_compile_nothing(self):
        torch.save(save_reference(self.directory).state_dict(), self.directory / "pytorch_model.bin")
        (self.directory / "model.safetensors").unlink()
        script = (
            "import sys; sys.modules['torch'] = sys.modules['transformers'] = None;"
            "import jax, mlm; jax.config.update('jax_log_compiles', True);"
            "mlm.load(sys.argv[1]).export(sys.argv[2])"
        )
        command = [sys.executable, "-c", script, self.directory, self.directory / "out"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertNotIn("XLA compilation", done.stderr)
        self.assertIn(QUERY, read_tensors(self.directory / "out"))


class RefusalsTest(ImportCase):
    @parameterized.parameters(
        ("bert", {"model_type": "llama"}, "architecture llama is not supported"),
        ("bert", {"model_type": None, "architectures": ["XLNetModel"]}, "architecture XLNet is not"),
        ("albert", {"num_hidden_groups": 2}, "num_hidden_groups=2"),
        ("albert", {"embedding_size": 16}, "embedding_size differs"),
        ("bert", {"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ("bert", {"position_embedding_type": "relative_key"}, 'position_embedding_type="relative_key"'),
        ("bert", {"hidden_act": "mish"}, 'hidden_act="mish" is not supported; these are: gelu'),
        ("bert", {"is_decoder": True}, "is_decoder=true"),
        ("bert", {"hidden_size": "16"}, 'hidden_size="16" must be a whole number'),
        ("bert", {"type_vocab_size": 2.0}, "token_types must be a whole number"),
        ("bert", {"tie_word_embeddings": "false"}, 'tie_word_embeddings="false" must be true or false'),
        ("bert", {"hidden_dropout_prob": None}, "hidden_dropout_prob=null must be a number"),
        ("bert", {"layer_norm_eps": "small"}, 'config.json: layer_norm_eps="small" must be a number'),
        ("bert", {"num_attention_heads": 3}, "16 does not divide among 3 heads"),
        ("bert", {"vocab_size": 70}, r"word_embeddings.weight .* shape \[64, 16\], .* \[70, 16\]"),
        ("bert", {"num_hidden_layers": 3}, "lack bert.encoder.layer.2"),
        ("deberta", {"pos_att_type": ["c2p"]}, "pos_att_type"),
        ("deberta_v2", {"conv_groups": 2}, "conv_groups=2"),
        ("modernbert", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("modernbert", {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, 'rope_type="yarn"'),
    )
    def test_a_config_that_cannot_be_followed(self, variant, changes, message):
        save_reference(self.directory, variant)
        edit_config(self.directory, **changes)
        self.assert_refused(message)

    def test_missing_files_and_entries(self):
        self.assert_refused("has no config.json")
        save_reference(self.directory)
        (self.directory / "model.safetensors").unlink()
        self.assert_refused("holds no weights")
        edit_config(self.directory, "hidden_size")
        self.assert_refused("lacks the entry 'hidden_size'")
        (self.directory / "config.json").write_text("[]")
        self.assert_refused("config.json holds a value of the wrong kind")

    @parameterized.parameters(
        ("masked_lm", QUERY, "encoder"),
        ("masked_lm", "cls.predictions.transform.dense.bias", "masked_lm head"),
        ("classify", "bert.pooler.dense", "classify head"),
    )
    def test_a_missing_tensor(self, head, name, part):
        save_reference(self.directory, head=head)
        self.remove(name)
        self.assert_refused(f"the {part} in .* is incomplete: the weights lack {name}")

    def test_quantised_weights(self):
        save_reference(self.directory)
        write_tensors(self.directory, read_tensors(self.directory) | {QUERY: np.ones((16, 16), np.int8)})
        self.assert_refused(f"{QUERY} .* is int8")

    @parameterized.parameters(0, 5, 200, -1)
    def test_a_truncated_file(self, end):
        save_reference(self.directory)
        file = self.directory / "model.safetensors"
        file.write_bytes(file.read_bytes()[:end])
        self.assert_refused("model.safetensors is cut short")

    def test_shards_that_are_elsewhere_or_absent(self):
        save_reference(self.directory)
        outside = (self.directory / "model.safetensors").rename(self.directory.parent / "outside.safetensors")
        for shard in ("../outside.safetensors", str(outside), "absent.safetensors"):
            (self.directory / "model.safetensors.index.json").write_text(
                json.dumps({"weight_map": {QUERY: shard}})
            )
            self.assert_refused(
                "not a file beside it" if "outside" in shard else "absent.safetensors is missing"
            )

    def test_a_tokenizer_larger_than_the_table(self):
        save_reference(self.directory, vocab_size=50)
        write_vocabulary(self.directory)
        self.assert_refused("tokenizer has 57 ids .* only 50 rows")


if __name__ == "__main__":
    absltest.main()
