"""Each task's loss and gradient on packed rows, beside transformers' on padded ones."""

import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.errors import UserError
from mlm.tasks.tag.words import split_words
from mlm.text.readers.examples import Answer, Labelled, Question, Tagged
from tests import recipes, task_models, toy_run
from tests.hub.references import torch, transformers

PAIRS = [("a cat", "it sat down"), ("dogs", "bark"), ("we went to the old mill", "no")]


class LossTest(parameterized.TestCase):
    def check(self, loaded, examples, model, loss):
        task = task_models.task_of(loaded)
        ours, gradient = task_models.loss_and_gradient(task, loaded, task_models.packed(task, examples))
        model.zero_grad()
        loss.backward()
        self.assertAlmostEqual(ours, loss.item(), delta=1e-4)
        np.testing.assert_allclose(gradient, model.get_input_embeddings().weight.grad, atol=1e-4)

    @parameterized.parameters(
        ("single", ["glad", "SAD", "Calm"], [2, 0, 1]),
        ("multiple", [("blue", "red"), (), ("green",)], [[1.0, 0, 1], [0, 0, 0], [0, 1, 0]]),
        ("number", ["0.5", "-2", "3"], [0.5, -2.0, 3.0]),
    )
    def test_classify(self, kind, labels, numbered):
        _, model, tokenizer = task_models.saved(kind)
        loss = model(
            **tokenizer(PAIRS, padding=True, return_tensors="pt"), labels=torch.tensor(numbered)
        ).loss
        self.check(task_models.loaded(kind).loaded, list(map(Labelled, PAIRS, labels)), model, loss)

    def test_soft_labels(self):
        _, model, tokenizer = task_models.saved("single")
        shares = [[0.5, 0.25, 0.25], [0.0, 1.0, 0.0], [0.1, 0.0, 0.9]]
        logits = model(**tokenizer(PAIRS, padding=True, return_tensors="pt")).logits
        examples = [Labelled(pair, tuple(map(str, row))) for pair, row in zip(PAIRS, shares, strict=True)]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(shares))
        self.check(task_models.loaded("single").loaded, examples, model, loss)

    def test_tag(self):
        _, model, tokenizer = task_models.saved("tag")
        sentences = {"ann lee ran": ["B-PER", "I-PER", "O"], "see bo .": ["O", "B-PER", "O"]}
        inputs = tokenizer(list(sentences), padding=True, return_tensors="pt")
        labels = torch.full_like(inputs["input_ids"], -100)
        labels[0, [1, 4, 7]], labels[1, [1, 4, 6]] = torch.tensor([1, 2, 0]), torch.tensor([0, 1, 0])
        examples = [Tagged(text, split_words(text), tags) for text, tags in sentences.items()]
        self.check(task_models.loaded("tag").loaded, examples, model, model(**inputs, labels=labels).loss)

    def test_answer(self):
        _, model, tokenizer = task_models.saved("answer")
        examples = [Question("who", "it was  bo lee", (Answer("bo lee", 8),)), Question("why", "no one", ())]
        # One at a time, since transformers lets padding into its softmax.
        losses = [
            model(
                **tokenizer(each.question, each.passage, return_tensors="pt"),
                start_positions=torch.tensor([start]),
                end_positions=torch.tensor([end]),
            ).loss
            for each, (start, end) in zip(examples, [(10, 14), (0, 0)], strict=True)
        ]
        self.check(task_models.loaded("answer").loaded, examples, model, sum(losses) / 2)

    def test_text_to_text(self):
        (ours := mlm.load(recipes.trained("t5")[0])).export(out := toy_run.scratch())
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(out).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(out)
        inputs, targets = ["kamo ri", "zenpa tu lo", "mo"], ["tu", "ka mo ri", "lo pa"]
        labels = tokenizer(targets, padding=True, return_tensors="pt")["input_ids"]
        labels[labels == tokenizer.pad_token_id] = -100
        loss = model(**tokenizer(inputs, padding=True, return_tensors="pt"), labels=labels).loss
        self.check(
            ours.loaded, [Labelled((a,), b) for a, b in zip(inputs, targets, strict=True)], model, loss
        )


class AnswerWindowsTest(absltest.TestCase):
    def test_only_windows_with_the_whole_answer_point_at_it(self):
        task = task_models.task_of(task_models.loaded("answer").loaded, length=20, stride=3)
        passage = "ab  cd ef  gh ij kl mn op qr st uv wx yz"
        for start in [at for at, letter in enumerate(passage) if letter in "aegkosw"]:
            answer = " ".join(passage[start:].split(" ")[:2]).strip()
            example = Question("who", passage, (Answer(answer, start),))
            (items,), (its,) = task.encode([example]), task.windows([example])
            self.assertEqual(
                {span for w in its for span in w.offsets}, set(task.tokenizer.encode(passage).offsets)
            )
            for item, window in zip(items, its, strict=True):
                first, last = item.labels["span"] - item.second
                if window.offsets[0][0] <= start and start + len(answer) <= window.offsets[-1][1]:
                    self.assertEqual(passage[window.offsets[first][0] : window.offsets[last][1]], answer)
                else:
                    self.assertEqual(item.labels["span"].tolist(), [0, 0])

    def test_an_answer_that_fits_no_window_is_not_taught_as_none(self):
        task, passage = task_models.task_of(task_models.loaded("answer").loaded), "a" * 60
        long, short = (Question("who", passage, (Answer(text, 0),)) for text in (passage, "a"))
        self.assertLen(task.units([long, short]), len(task.units([short])))

    def test_a_stride_that_would_skip_text_is_refused(self):
        with self.assertRaisesRegex(UserError, "task.stride=10 would skip text.* only 9"):
            task_models.task_of(task_models.loaded("answer").loaded, length=20, stride=10)

    def test_an_answer_that_the_tokenizer_drops_is_named(self):
        example = Question("who", "a \u200b b", (Answer("\u200b", 2),), place="q.jsonl, line 3")
        with self.assertRaisesRegex(UserError, "q.jsonl, line 3: the answer"):
            task_models.task_of(task_models.loaded("answer").loaded).encode([example])


if __name__ == "__main__":
    absltest.main()
