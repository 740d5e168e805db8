"""Each loss beside an independent one on the same corrupted rows: transformers, or else plain NumPy.

The transformers models are the exports of short runs, so these also show that every recipe exports.
"""

import functools
import math

import jax
import numpy as np
import torch
import transformers
from absl.testing import absltest, parameterized

import mlm
from mlm.pipeline.pairs import NO_PAIR
from mlm.tasks.heads import task_head
from tests import recipes, toy_run
from tests.hub.peer import IGNORED, load_strictly
from tests.marks import slow


class Case:
    """A trained recipe, some corrupted rows, and our means over them."""

    def __init__(self, name):
        self.workdir, self.objective = recipes.trained(name)[0], recipes.setup(name).objective
        self.ours = mlm.load(self.workdir)
        self.weights = jax.device_get(self.ours.loaded.weights)
        self.batch = recipes.corrupt(self.objective, recipes.setup(name).data.rows.take([-1, *range(7)]))
        terms = jax.jit(lambda: self.objective.terms(self.ours.model, jax.device_put(self.batch), None))()
        self.means = self.objective.means(jax.device_get(terms))

    def export(self, auto_class, *options):
        out = toy_run.scratch()
        result = toy_run.command("export", f"--model={self.workdir}", f"--out={out}", *options)
        assert result.status == 0, result.err
        return load_strictly(auto_class, out).requires_grad_(False)

    def unpacked(self, values, fill=0, segments="segments"):
        """Each document of the packed rows in a padded row of its own."""
        numbers = self.batch[segments]
        documents = [
            torch.tensor(np.asarray(values)[row][numbers[row] == number].astype(np.int64))
            for row in range(len(numbers))
            for number in range(1, self.batch["segments"][row].max() + 1)
        ]
        return torch.nn.utils.rnn.pad_sequence(documents, batch_first=True, padding_value=fill)

    def inputs(self, tokens, segments="segments"):
        return {
            "input_ids": self.unpacked(tokens, 0, segments),
            "attention_mask": self.unpacked(np.ones_like(tokens), 0, segments),
        }

    @property
    def labels(self):
        return self.unpacked(np.where(self.batch["chosen"], self.batch["tokens"], IGNORED), IGNORED)

    def dense(self, x, name):
        return x @ self.weights[f"{name}.kernel"] + self.weights[f"{name}.bias"]

    def norm(self, x, name):
        spread = np.sqrt(x.var(axis=-1, keepdims=True) + self.ours.architecture.norm_epsilon)
        normal = (x - x.mean(axis=-1, keepdims=True)) / spread
        return normal * self.weights[f"{name}.scale"] + self.weights[f"{name}.bias"]


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def mask_decoder_loss(case, model, positions):
    """Transformers' own layers, run as the DeBERTa paper's decoder runs them."""
    inputs, encoder = case.inputs(case.batch["inputs"]), model.deberta.encoder
    before_last = model.deberta(**inputs, output_hidden_states=True).hidden_states[-2]
    query = before_last + torch.tensor(positions[: before_last.shape[1]])
    for _ in range(2):
        query = encoder.layer[-1](
            before_last,
            encoder.get_attention_mask(inputs["attention_mask"]),
            query_states=query,
            relative_pos=encoder.get_rel_pos(before_last),
            rel_embeddings=encoder.get_rel_embedding(),
        )[0]
    return torch.nn.functional.cross_entropy(model.cls(query).transpose(1, 2), case.labels).item()


def replaced_rows(case):
    batch, generator = jax.device_put(case.batch), case.ours.model.heads["generator"]
    logits = jax.jit(lambda: generator.logits(batch["inputs"], batch["segments"], batch["at"], None))()
    return np.asarray(jax.jit(case.objective.replace)(logits, batch))


case_of = functools.cache(Case)


class ReferencesTest(parameterized.TestCase):
    def assertClose(self, ours, theirs):
        self.assertAlmostEqual(ours, float(theirs), delta=1e-4)

    @parameterized.parameters(
        ("modernbert", "ModernBertForMaskedLM"),
        ("roberta", "RobertaForMaskedLM"),
        ("multilingual", "RobertaForMaskedLM"),
    )
    @slow
    def test_masked_loss(self, name, expected_class):
        case = case_of(name)
        model = case.export(transformers.AutoModelForMaskedLM)
        self.assertEqual(type(model).__name__, expected_class)
        self.assertClose(
            case.means["loss"], model(**case.inputs(case.batch["inputs"]), labels=case.labels).loss
        )

    @slow
    def test_mlm_fast(self):
        case = case_of("mlm_fast")
        model, batch = case.export(transformers.AutoModelForMaskedLM), case.batch
        self.assertEqual(
            (type(model).__name__, model.config.classifier_pooling), ("ModernBertForMaskedLM", "mean")
        )
        inputs, shown = case.inputs(batch["inputs"]), case.unpacked(batch["shown"]).bool()
        self.assertClose(case.means["masked_loss"], model(**inputs, labels=case.labels).loss)
        head = (torch.tensor(case.weights[f"heads.duplicates.{x}"]) for x in ("output.embedding", "bias"))
        scores = torch.nn.functional.linear(model.model(**inputs).last_hidden_state[shown], *head)[:, 0]
        labels = case.unpacked(batch["duplicated"])[shown].float()
        theirs = torch.nn.functional.binary_cross_entropy_with_logits(scores, labels)
        self.assertClose(case.means["duplicates_loss"], theirs)
        self.assertEqual(task_head(case.ours.loaded, "classify", ("a", "b"))[0].pooling, "mean")

    def test_bert(self):
        case = case_of("bert")
        batch, model = case.batch, case.export(transformers.AutoModelForPreTraining)
        at_pair = np.arange(batch["tokens"].shape[1]) == batch["pair_at"][:, None]
        has_label = at_pair & (batch["pair_label"][:, None] != NO_PAIR)
        pair_labels = case.unpacked(np.where(has_label, batch["pair_label"][:, None], IGNORED))[:, 0]
        self.assertContainsSubset([0, 1], pair_labels.tolist())
        theirs = model(
            **case.inputs(batch["inputs"]),
            token_type_ids=case.unpacked(batch["types"]),
            labels=case.labels,
            next_sentence_label=pair_labels,
        )
        self.assertClose(case.means["loss"], theirs.loss)

    @slow
    def test_spanbert(self):
        case = case_of("spanbert")
        model, labels = case.export(transformers.AutoModelForMaskedLM), case.labels.numpy()
        theirs = model(
            **(inputs := case.inputs(case.batch["inputs"])), labels=case.labels, output_hidden_states=True
        )
        self.assertClose(case.means["masked_loss"], theirs.loss)

        losses, head, hidden = [], "heads.span_boundary", theirs.hidden_states[-1].numpy()
        for row, place in zip(*np.nonzero(labels != IGNORED), strict=True):
            left = right = place
            while labels[row, left] != IGNORED:
                left -= 1
            while labels[row, right] != IGNORED:
                right += 1
            if left > 0 and right < inputs["attention_mask"][row].sum() - 1 and place - left <= 15:
                offset = case.weights[f"{head}.offsets.embedding"][place - left - 1]
                x = np.concatenate([hidden[row, left], hidden[row, right], offset])
                x = case.norm(gelu(case.dense(x, f"{head}.joining")), f"{head}.joining_norm")
                x = case.norm(gelu(case.dense(x, f"{head}.dense")), f"{head}.norm")
                logits = (
                    case.weights["encoder.embeddings.tokens.embedding"] @ x + case.weights[f"{head}.bias"]
                )
                losses.append(np.log(np.exp(logits).sum()) - logits[labels[row, place]])
        self.assertBetween(len(losses), 10, (labels != IGNORED).sum() - 1)
        self.assertClose(case.means["span_boundary_loss"], np.mean(losses))
        self.assertClose(case.means["loss"], theirs.loss + np.mean(losses))

    @slow
    def test_electra(self):
        case = case_of("electra")
        generator = case.export(transformers.AutoModelForMaskedLM, "--generator")
        discriminator = case.export(transformers.AutoModelForPreTraining)
        self.assertEqual(type(discriminator).__name__, "ElectraForPreTraining")
        self.assertTrue(
            generator.get_input_embeddings().weight.equal(discriminator.get_input_embeddings().weight)
        )
        guessing = generator(**case.inputs(case.batch["inputs"]), labels=case.labels).loss
        shown = replaced_rows(case)
        detecting = discriminator(
            **case.inputs(shown), labels=case.unpacked(shown != case.batch["tokens"])
        ).loss
        self.assertClose(case.means["generator_loss"], guessing)
        self.assertClose(case.means["detection_loss"], detecting)
        self.assertClose(case.means["loss"], guessing + 50 * detecting)

    @slow
    def test_deberta(self):
        case = case_of("deberta")
        model = case.export(transformers.AutoModelForMaskedLM)
        positions = case.weights["heads.mask_decoder.positions.embedding"]
        self.assertClose(case.means["loss"], mask_decoder_loss(case, model, positions))

    @slow
    def test_deberta_v3(self):
        case = case_of("deberta_v3")
        generator = case.export(transformers.AutoModelForMaskedLM, "--generator")
        positions = case.weights["heads.generator.positions.embedding"]
        self.assertClose(case.means["generator_loss"], mask_decoder_loss(case, generator, positions))

        inputs, head = case.inputs(shown := replaced_rows(case)), "heads.replaced"
        hidden = case.export(transformers.AutoModel)(**inputs).last_hidden_state.numpy()
        x = gelu(case.dense(case.norm(hidden + hidden[:, :1], f"{head}.input_norm"), f"{head}.dense"))
        scores = x @ case.weights[f"{head}.output.embedding"][0] + case.weights[f"{head}.bias"]
        losses = np.log1p(np.exp(np.where(case.unpacked(shown != case.batch["tokens"]), -scores, scores)))
        self.assertClose(case.means["detection_loss"], losses[inputs["attention_mask"].numpy() > 0].mean())

    def test_t5(self):
        case = case_of("t5")
        model = case.export(transformers.AutoModelForSeq2SeqLM)
        labels = case.unpacked(case.batch["targets"], IGNORED, "target_segments")
        theirs = model(**case.inputs(case.batch["inputs"], "input_segments"), labels=labels)
        z_loss = theirs.logits.logsumexp(dim=-1)[labels != IGNORED].square().mean()
        self.assertClose(case.means["loss"], theirs.loss + 1e-4 * z_loss)

        # A span's score is the chance of its tokens, and then of any sentinel or the end.
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
        best = case.ours.fill("Kamo [MASK] ritu.", top=3)[0][-1]
        self.assertEqual(tokenizer("<extra_id_0>")["input_ids"], [len(tokenizer) - 1, tokenizer.eos_token_id])
        ids = [*tokenizer("Kamo")["input_ids"][:-1], len(tokenizer) - 1, *tokenizer("ritu.")["input_ids"]]
        written, score, ends = (
            [0, len(tokenizer) - 1],
            1.0,
            [*range(len(tokenizer) - 100, len(tokenizer)), ids[-1]],
        )
        while True:
            chances = (
                model(torch.tensor([ids]), decoder_input_ids=torch.tensor([written])).logits[0, -1].softmax(0)
            )
            token = (
                best.id
                if len(written) == 2
                else int((chances * torch.tensor(case.ours.tokenizer.is_text)).argmax())
            )
            if len(written) == 10 or (len(written) > 2 and chances[ends].sum() > chances[token]):
                break
            written, score = [*written, token], score * chances[token].item()
        self.assertAlmostEqual(best.score / (score * chances[ends].sum().item()), 1, delta=1e-3)

    @parameterized.parameters("electra", "deberta_v3", "deberta", "t5")
    @slow
    def test_an_export_comes_back_with_all_it_needs_to_fill_blanks(self, name):
        case = case_of(name)
        case.ours.export(out := toy_run.scratch())
        self.assertEqual(toy_run.weight_bytes(out), toy_run.weight_bytes(case.workdir))
        again, before = mlm.load(out).loaded, case.ours.loaded
        self.assertEqual((again.heads, again.last_run), (before.heads, before.last_run))


if __name__ == "__main__":
    absltest.main()
