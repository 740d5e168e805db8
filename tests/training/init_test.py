import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.errors import UserError
from mlm.hub.importing import import_model
from mlm.models.model import TOKEN_TABLE, ModelDef
from mlm.optim.schedule import learning_rate
from mlm.training.experiment import Experiment
from mlm.training.init import grow_vocabulary
from tests.hub.references import (
    LABELS,
    VOCABULARY,
    auto_class,
    read_tensors,
    save_reference,
    transformers,
    write_tensors,
)
from tests.marks import slow
from tests.text.tokenizers.samples import SIZE, assert_same_ids, assert_same_queries, corpus

from tests.hub import peer  # isort: skip  Only after the check that PyTorch is there.


WORDS = ["kalo", "miter", "uning", "sapo", "drive", "exny", "belka", "qulo", "poter"]
LETTERS = 57  # The ids of a reference model's tokenizer, which leave seven rows of its table spare.
SMALL = {"model.layers": 1, "model.width": 16, "model.heads": 2, "tokenizer.size": SIZE}


def config_for(directory, settings):
    text = directory / "text.txt"
    text.write_text("\n\n".join(corpus()), encoding="utf-8")
    config = mlm.default_config()
    usual = {"data.train": str(text), "data.valid_tokens": 512, "train.batch": 4, "train.steps": 4}
    config.update_from_flattened_dict(usual | {"compute.precision": "float32"} | settings)
    return config


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def logits_of(loaded, tokens, mask):
    model_def = ModelDef.of(loaded.architecture, loaded.heads)

    @jax.jit
    def run(weights, tokens, mask):
        model = model_def.bind(weights)
        return model.logits("masked_lm", model.encoder(tokens, mask))

    return np.asarray(run(loaded.weights, tokens, mask))


class StartCase(parameterized.TestCase):
    def setUp(self):
        self.directory = Path(self.create_tempdir())
        self.source, self.out = self.directory / "source", self.directory / "out"

    def export_and_compare(self, trained):
        """Returns transformers' model and tokenizer, once they have agreed with ours on a padded batch."""
        trained.export(self.out)
        model = peer.load_strictly(auto_class("masked_lm"), self.out)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.out)
        assert_same_ids(self, trained.tokenizer, tokenizer)
        assert_same_queries(self, trained.tokenizer, tokenizer)
        inputs = tokenizer(["The cat sat on a kalo.", "[MASK] sapo"], padding=True, return_tensors="pt")
        tokens, mask = inputs.input_ids.numpy(), inputs.attention_mask.numpy()
        ours, theirs = logits_of(trained.loaded, tokens, mask), model(**inputs).logits.detach().numpy()
        np.testing.assert_allclose(ours[mask > 0], theirs[mask > 0], atol=1e-4)
        return model, tokenizer


class ContinuedRunTest(StartCase):
    """One run from an untied BERT with a next-sentence head and a tensor of no known use, adding words."""

    @classmethod
    def setUpClass(cls):
        directory = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        source, cls.workdir = directory / "source", directory / "run"
        save_reference(source, "bert", "pretraining", tie_word_embeddings=False, num_hidden_layers=1)
        cls.before = read_tensors(source) | {"span.weight": np.arange(3, dtype=np.float32)}
        write_tensors(source, cls.before)
        settings = {"init": str(source), "tokenizer.add_words": ",".join(WORDS), "checkpoint.every": 10}
        cls.config = config_for(directory, settings | {"train.steps": 20, "train.learning_rate": 1e-2})
        with absltest.TestCase().assertLogs("mlm") as logs:
            cls.trained = mlm.train(cls.config, cls.workdir)
        cls.said = "\n".join(logs.output)
        shutil.rmtree(source)  # Neither export nor resuming may need it again.

    def test_the_held_out_loss_is_reported_before_and_after(self):
        first, *_, last = (line for line in metrics_of(self.workdir) if "valid_loss" in line)
        self.assertEqual((first["step"], last["step"]), (0, 20))
        self.assertLess(last["valid_loss"], first["valid_loss"] - 0.3)
        self.assertIn(f"{first['valid_loss']:.3f} before and {last['valid_loss']:.3f} after", self.said)

    def test_the_user_is_told_what_is_trained_kept_and_unused(self):
        for told in ("continuing: encoder, masked_lm", "not trained: next_sentence", "Unused.*span.weight"):
            self.assertRegex(self.said, told)

    def test_the_export_has_the_new_words_and_every_untrained_tensor(self):
        model, tokenizer = self.export_and_compare(self.trained)
        after, size = read_tensors(self.out), LETTERS + len(WORDS)
        self.assertEqual(tokenizer.encode(" ".join(WORDS))[1:-1], list(range(LETTERS, size)))
        self.assertEqual((model.config.vocab_size, model.config.tie_word_embeddings), (size, False))
        self.assertContainsSubset(self.before, after)
        for name, tensor in self.before.items():
            untrained = name.startswith(("bert.pooler", "cls.seq_relationship", "span"))
            self.assertEqual(np.array_equal(tensor, after[name]), untrained, name)

    def test_a_resumed_run_ends_as_the_unbroken_one(self):
        broken = Path(shutil.copytree(self.workdir, self.directory / "run"))
        shutil.rmtree(broken / "checkpoints/20")
        with self.assertLogs("mlm") as logs:
            resumed = mlm.train(self.config, broken).loaded
        self.assertRegex("\n".join(logs.output), r"(?s)after step 10 of 20.* before and ")
        np.testing.assert_equal(*jax.device_get((resumed.weights, self.trained.loaded.weights)))
        np.testing.assert_equal(resumed.unused, self.trained.loaded.unused)


class InitTest(StartCase):
    def setup_from(self, settings):
        return Experiment.of(config_for(self.directory, {"init": str(self.source)} | settings))

    @slow
    def test_a_classifier_refuses_to_fill_until_a_run_has_trained_a_new_head(self):
        save_reference(self.source, "roberta", "classify", num_hidden_layers=1)
        with self.assertRaisesRegex(UserError, "no trained masked-LM head"):
            mlm.load(self.source).fill("a [MASK]")
        with self.assertLogs("mlm") as logs:
            trained = mlm.train(
                config_for(self.directory, {"init": str(self.source)}), self.directory / "run"
            )
        self.assertRegex("\n".join(logs.output), "new: masked_lm; kept for export but not trained: classify")
        self.export_and_compare(trained)
        classifier = peer.load_strictly(auto_class("classify"), self.out)
        self.assertEqual(tuple(classifier.config.id2label.values()), LABELS)
        for name, tensor in classifier.classifier.state_dict().items():
            np.testing.assert_array_equal(tensor, read_tensors(self.source)[f"classifier.{name}"])

    def test_shape_and_tokenizer_follow_the_checkpoint_and_only_dropout_can_change(self):
        save_reference(self.source)
        imported = import_model(str(self.source))
        with self.assertLogs("mlm", "WARNING") as logs:
            setup = self.setup_from({"model.layers": 5, "tokenizer.kind": "bpe", "model.dropout": 0.3})
        self.assertRegex(logs.output[0], r"not used: (?=.*model.layers=5)(?=.*tokenizer.kind=bpe)")
        self.assertEqual(setup.start.architecture, dataclasses.replace(imported.architecture, dropout=0.3))
        self.assertEqual(setup.start.tokenizer.fingerprint, imported.tokenizer.fingerprint)
        self.assertEqual(setup.config.data.length, 48)
        np.testing.assert_equal(*jax.device_get((setup.first_weights(), imported.weights)))

    def test_a_rate_that_is_meant_for_a_new_model_gets_a_warning(self):
        save_reference(self.source)
        with self.assertLogs("mlm", "WARNING") as logs:
            self.setup_from({"train.learning_rate": 0.1})
        self.assertIn("train.learning_rate=0.1 may undo", logs.output[0])

    @parameterized.parameters((1, 512), (3, 510))
    def test_a_row_longer_than_robertas_positions_is_refused(self, pad_id, usable):
        save_reference(self.source, "roberta", pad_token_id=pad_id, max_position_embeddings=514)
        self.assertEqual(self.setup_from({"data.length": usable}).config.data.length, usable)
        with self.assertRaisesRegex(UserError, f"data.length={usable + 1} is beyond the model's {usable}"):
            self.setup_from({"data.length": usable + 1})

    @slow
    def test_a_longer_phase_starts_afresh_from_the_learned_positions(self):
        learned = SMALL | {"model.learned_positions": True, "model.relative_positions": "none"}
        first = mlm.train(config_for(self.directory, learned | {"data.length": 128}), self.source).loaded
        settings = {"init": str(self.source), "data.length": 512, "train.steps": 1}
        config = config_for(self.directory, settings | {"train.learning_rate": 1e-3})
        second = mlm.train(config, self.directory / "run").loaded

        rates = [line.get("learning_rate") for line in metrics_of(self.directory / "run")]
        self.assertEqual(rates, [None, learning_rate(0, 1, config.train)])
        name = "encoder.embeddings.positions.embedding"
        moved = abs(np.asarray(second.weights[name] - first.weights[name]))
        # Only a fresh Adam moves every weight that has a gradient by the learning rate, and none further.
        self.assertAlmostEqual(float(np.median(moved[:32])), 1e-3, delta=5e-5)
        self.assertLess(moved.max(), 1.05e-3)


@slow
class FromNothingTest(StartCase):
    @parameterized.named_parameters(
        ("sentencepiece", {"tokenizer.lowercase": True, "model.activation": "silu"}, "modernbert"),
        (
            "informed",
            {
                "start.token_vectors": True,
                "start.local_attention": True,
                "model.attention_bias": True,
                "optimizer.kind": "muon",
            },
            "modernbert",
        ),
        ("bpe", {"tokenizer.kind": "bpe", "model.tied_output": False}, "modernbert"),
        (
            "wordpiece",
            {
                "tokenizer.kind": "wordpiece",
                "model.activation": "gelu_tanh",
                "model.relative_positions": "none",
                "model.norm_place": "post",
                "model.gated": False,
                "model.token_types": 2,
                **{
                    f"model.{n}": True
                    for n in ("learned_positions", "attention_bias", "norm_bias", "ffn_bias")
                },
            },
            "bert",
        ),
    )
    def test_a_trained_model_and_its_tokenizer_agree_in_transformers(self, settings, model_type):
        config = config_for(
            self.directory, SMALL | {"data.length": 32, "model.norm_epsilon": 1e-2} | settings
        )
        trained = mlm.train(config, self.directory / "run")
        model, tokenizer = self.export_and_compare(trained)
        self.assertEqual(model.config.model_type, model_type)
        self.assertEqual(model.config.tie_word_embeddings, config.model.tied_output)
        self.assertEqual((model.config.pad_token_id, len(tokenizer)), (trained.tokenizer.special.pad, SIZE))


class AddedWordsTest(StartCase):
    def test_every_table_grows_and_old_predictions_stay(self):
        save_reference(self.source, tie_word_embeddings=False, vocab_size=LETTERS, num_hidden_layers=1)
        old = import_model(str(self.source))
        new = grow_vocabulary(old, WORDS[:5])
        for name in (TOKEN_TABLE, "heads.masked_lm.output.embedding", "heads.masked_lm.bias"):
            self.assertLen(new.weights[name], LETTERS + 5)
            np.testing.assert_array_equal(np.asarray(new.weights[name])[:LETTERS], old.weights[name])
        tokens = np.arange(5, 45)[None]
        before, after = (logits_of(each, tokens, np.ones_like(tokens)) for each in (old, new))
        np.testing.assert_allclose(after[..., :LETTERS], before, atol=1e-5)
        for token, word in enumerate(WORDS[:5], LETTERS):
            mean = before[..., old.tokenizer.encode(word).ids].mean(axis=-1)
            np.testing.assert_allclose(after[..., token], mean, atol=1e-5)
        self.assertLess(after.argmax(axis=-1).max(), LETTERS)

    def test_spare_rows_are_used_before_the_table_grows(self):
        save_reference(self.source)
        grown = grow_vocabulary(import_model(str(self.source)), WORDS[:2])
        self.assertEqual((grown.tokenizer.size, grown.architecture.vocab_size), (LETTERS + 2, VOCABULARY))


if __name__ == "__main__":
    absltest.main()
