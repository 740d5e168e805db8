"""Each loss beside one written with PyTorch, on transformers' models, a document at a time."""

import collections
import dataclasses

import jax
import numpy as np
from absl.testing import absltest, parameterized

from mlm.hub.exporting import export_hf
from mlm.hub.load import load_model
from tests import teachers, toy_run
from tests.hub.references import LABELS, auto_class, torch
from tests.marks import slow

functional = torch.nn.functional
PIECES = 57  # The tables have more rows, which are no choices.


def student_in_pytorch(setup, head):
    """The student's weights, moved away from the teacher's, and the same model in transformers."""
    rng = np.random.default_rng(0)
    weights = {
        name: np.asarray(x) + rng.normal(0, 0.1, x.shape).astype(np.float32)
        for name, x in setup.first_weights().items()
    }
    loaded = dataclasses.replace(setup.start, heads=setup.heads, weights=weights, last_run=None)
    export_hf(loaded, out := toy_run.scratch() / "student")
    return weights, auto_class(head).from_pretrained(out).eval()


def documents(batch):
    for row, segments in enumerate(batch["segments"]):
        for number in range(1, segments.max() + 1):
            yield row, number - 1, np.flatnonzero(segments == number)


def run(model, batch, row, places, **more):
    inputs = {"input_ids": batch["inputs"][row, places]}
    if "types" in batch and getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = batch["types"][row, places]
    with torch.no_grad():
        tensors = {name: torch.tensor(x)[None].long() for name, x in (inputs | more).items()}
        return model(**tensors, output_hidden_states=True)


def kl(ours, theirs, temperature):
    ours, theirs = (
        functional.log_softmax(ours / temperature, -1),
        functional.softmax(theirs / temperature, -1),
    )
    return temperature**2 * functional.kl_div(ours, theirs, reduction="none").sum(-1)


def scores(model, states, layer):
    attention = model.base_model.encoder.layer[layer].attention.self
    query, key = (
        each(states[layer])[0].unflatten(-1, (attention.num_attention_heads, -1))
        for each in (attention.query, attention.key)
    )
    return torch.einsum("thk,lhk->tlh", query, key) / query.shape[-1] ** 0.5


class Case(parameterized.TestCase):
    def assert_means(self, found, values):
        for name, parts in values.items():
            wanted = torch.cat([part.reshape(-1) for part in parts]).mean().item()
            self.assertAlmostEqual(found[name], wanted, delta=1e-4 * max(1, wanted), msg=name)


class TextTest(Case):
    @parameterized.parameters(True, False)
    def test_distilberts_losses(self, everywhere):
        directory, teacher = teachers.teacher()
        setup = teachers.setup("distilbert", directory, changes={"distil.soft_everywhere": everywhere})
        weights, student = student_in_pytorch(setup, "masked_lm")
        batch, found = teachers.metrics(setup, weights, setup.data.batches[0])
        values = collections.defaultdict(list)
        for row, _, places in documents(batch):
            ours, theirs = (run(model, batch, row, places) for model in (student, teacher))
            chosen, targets = batch["chosen"][row, places], torch.tensor(batch["tokens"][row, places]).long()
            values["soft_loss"].append(
                kl(ours.logits[0, :, :PIECES], theirs.logits[0, :, :PIECES], 2)[chosen | everywhere]
            )
            values["masked_loss"].append(
                functional.cross_entropy(ours.logits[0], targets, reduction="none")[chosen]
            )
            states = ours.hidden_states[-1][0], theirs.hidden_states[-1][0]
            values["cosine_loss"].append(
                functional.cosine_embedding_loss(*states, torch.ones(len(places)), reduction="none")
            )
        self.assert_means(found, values)
        self.assertAlmostEqual(
            found["loss"], 5 * found["soft_loss"] + 2 * found["masked_loss"] + found["cosine_loss"], places=4
        )

    @torch.no_grad()
    def test_tinyberts_losses_on_the_layers(self):
        directory, teacher = teachers.teacher()
        setup = teachers.setup("tinybert", directory, changes={"model.layers": 2})
        weights, student = student_in_pytorch(setup, "")
        matrix, bias = (torch.tensor(weights[f"heads.to_teacher.{n}"]) for n in ("output.embedding", "bias"))
        batch, found = teachers.metrics(setup, weights, setup.data.batches[0])
        np.testing.assert_array_equal(batch["inputs"], batch["tokens"])
        values = collections.defaultdict(list)
        for row, _, places in documents(batch):
            ours, theirs = (run(model, batch, row, places).hidden_states for model in (student, teacher))
            errors = [
                functional.mse_loss(functional.linear(ours[n], matrix, bias), theirs[2 * n], reduction="none")
                for n in range(3)
            ]
            values["embedding_loss"].append(errors[0])
            values["hidden_loss"].append(errors[1] + errors[2])
            values["attention_loss"].append(
                sum((scores(student, ours, n) - scores(teacher, theirs, 2 * n + 1)) ** 2 for n in range(2))
            )
        self.assert_means(found, values)
        self.assertAlmostEqual(found["loss"], sum(found[name] for name in values), places=4)


@slow
class TaskTest(Case):
    @parameterized.parameters("classify", "several", "number", "tag", "answer", "generate")
    def test_losses_on_the_outputs(self, kind):
        head = "classify" if kind in ("several", "number") else kind
        options = {
            "several": {"problem_type": "multi_label_classification"},
            "generate": {"num_decoder_layers": 2},
        }.get(kind, {})
        directory, teacher = teachers.teacher("t5" if kind == "generate" else "bert", head, 2, **options)
        if kind == "number":
            directory, teacher = one_output(directory)
        changes = {"distil.prediction": 1, "distil.cosine": 0, "distil.swap_rate": 0.4}
        setup = teachers.setup("distilbert", directory, kind, changes)
        weights, student = student_in_pytorch(setup, head)
        batch, found = teachers.metrics(setup, weights, setup.data.batches[0])
        self.assertTrue((batch["inputs"] != batch["tokens"]).any())
        values = collections.defaultdict(list)
        for row, slot, places in documents(batch):
            (ours, gold), (theirs, _) = (
                outputs(kind, model, batch, row, slot, places) for model in (student, teacher)
            )
            if kind == "number":
                values["soft_loss"].append((ours - theirs) ** 2)
                values["prediction_loss"].append((ours - theirs) ** 2)
                values["label_loss"].append((ours - gold) ** 2)
                continue
            values["soft_loss"].append(kl(ours, theirs, 2))
            surprise = -functional.softmax(theirs / 2, -1) * functional.log_softmax(ours / 2, -1)
            values["prediction_loss"].append(surprise.mean(-1) if head == "classify" else surprise.sum(-1))
            values["label_loss"].append(functional.cross_entropy(ours, gold.long(), reduction="none"))
        self.assert_means(found, values)


def one_output(directory):
    model = auto_class("classify").from_pretrained(directory, num_labels=1, ignore_mismatched_sizes=True)
    model.classifier.weight.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(out := toy_run.scratch())
    (out / "vocab.txt").write_text((directory / "vocab.txt").read_text())
    return out, model.eval()


def outputs(kind, model, batch, row, slot, places):
    """A row of logits for each choice that the model makes about a document, and the right answers."""
    if kind == "generate":
        target = batch["targets"][row, batch["target_segments"][row] == slot + 1]
        with torch.no_grad():
            inputs, labels = (torch.tensor(x)[None].long() for x in (batch["inputs"][row, places], target))
            return model(inputs, labels=labels).logits[0, :, :PIECES], labels[0]
    found = run(model, batch, row, places)
    if kind == "answer":
        return torch.cat([found.start_logits, found.end_logits]), torch.tensor(batch["span"][row, slot])
    if kind == "tag":
        tags = torch.tensor(batch["tags"][row, places])
        return found.logits[0][tags >= 0], tags[tags >= 0]
    gold = torch.tensor(batch["labels"][row, slot])
    if kind == "several":
        return torch.stack([torch.zeros(len(LABELS)), found.logits[0]], -1), gold
    return found.logits, gold[None]


@slow
class TeacherTest(absltest.TestCase):
    def test_padding_changes_no_loss_and_the_teacher_has_no_dropout(self):
        changes = {"distil.hidden": 1, "distil.attention": 1, "distil.prediction": 1, "model.dropout": 0}
        changes |= {"model.attention_dropout": 0}
        setup = teachers.setup("distilbert", teachers.teacher(head="classify")[0], "classify", changes)
        self.assertGreater(load_model(setup.config.teacher).architecture.dropout, 0)
        weights, rows = setup.first_weights(), setup.data.batches[0]
        room = 48 - rows["tokens"].shape[1]
        padded = {
            name: np.pad(x, [(0, 1), (0, room * (name in ("tokens", "segments", "types")))])
            for name, x in rows.items()
        }
        keys = jax.random.split(jax.random.key(0), len(padded["tokens"]))
        plain, found = (
            teachers.metrics(setup, weights, rows)[1],
            teachers.metrics(setup, weights, padded, keys=keys)[1],
        )
        self.assertContainsSubset(["embedding_loss", "attention_loss", "cosine_loss", "soft_loss"], plain)
        for name, value in plain.items():
            self.assertAlmostEqual(found[name], value, delta=1e-5 * max(1, value), msg=name)

    def test_the_task_stage_trains_the_layers_first_and_then_the_predictions(self):
        setup = teachers.setup("tinybert", teachers.teacher(head="classify", layers=2)[0], "classify")
        weights, rows = setup.first_weights(), setup.data.batches[0]
        early, late = (teachers.metrics(setup, weights, rows, progress)[1] for progress in (0.76, 0.78))
        self.assertAlmostEqual(
            early["loss"], early["embedding_loss"] + early["hidden_loss"] + early["attention_loss"], places=4
        )
        self.assertEqual(late["loss"], late["prediction_loss"])


if __name__ == "__main__":
    absltest.main()
