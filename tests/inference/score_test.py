import dataclasses
import functools
import io
import json
from pathlib import Path
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.inference.pretrained import Pretrained
from tests import toy_run
from tests.hub import references
from tests.hub.references import torch, transformers

ROOM = 46  # Of the reference's 48 positions.
TEXTS = ["the cat sat", "a", "", "dogs ? bark loudly", "it is", "we go by bus to a zoo"]
PAIRS = [
    ("cats sit", "cats sits", "agreement"),
    ("he is", "he are", "agreement"),
    ("she has", "she have", "agreement"),
    ("a dog", "dog a", "order"),
    ("to go", "go to", "order"),
]


@functools.cache
def saved():
    """Every letter is a piece, so most words have several."""
    reference = references.save_reference(directory := toy_run.scratch())
    return directory, reference, transformers.BertTokenizer.from_pretrained(directory)


@functools.cache
def model():
    return mlm.load(saved()[0])


def direct(text, within_word=False):
    """Each token's log-probability by transformers: a pass for each, with the words that it finds."""
    _, reference, tokenizer = saved()
    encoding = tokenizer(text, add_special_tokens=False)
    ids, words, scores = encoding["input_ids"], encoding.word_ids(), []
    for at, target in enumerate(ids):
        hidden = [n for n in range(at, len(ids)) if n == at or (within_word and words[n] == words[at])]
        shown = [tokenizer.mask_token_id if n in hidden else token for n, token in enumerate(ids)]
        first = int(np.clip(at - ROOM // 2, 0, max(len(ids) - ROOM, 0)))
        row = [tokenizer.cls_token_id, *shown[first : first + ROOM], tokenizer.sep_token_id]
        with torch.no_grad():
            scores.append(reference(torch.tensor([row])).logits[0, 1 + at - first].log_softmax(-1)[target])
    return np.array(scores, float)


def command(*arguments):
    return toy_run.command("score", f"--model={saved()[0]}", *arguments)


class SentencesTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_scores_are_those_of_transformers_however_they_are_packed(self, within_word):
        texts = [*TEXTS, "this text has more letters than the model has positions for them all"]
        scores = list(model().score(texts, within_word=within_word))
        self.assertEqual([score.text for score in scores], texts)
        for score in scores:
            expected = direct(score.text, within_word)
            np.testing.assert_allclose([token.score for token in score.tokens], expected, atol=1e-4)
            self.assertAlmostEqual(score.score, expected.sum(), delta=1e-3)
        self.assertGreater(abs(direct(TEXTS[0], True) - direct(TEXTS[0])).max(), 1e-2)

    def test_scores_come_before_the_input_ends(self):
        def endless():
            while True:
                yield "a"

        self.assertAlmostEqual(next(model().score(endless())).score, direct("a").sum(), delta=1e-3)

    def test_a_model_without_the_head_is_refused_with_the_reason(self):
        with self.assertRaisesRegex(mlm.UserError, "no trained masked-LM head.*its heads: none"):
            Pretrained(dataclasses.replace(model().loaded, heads={})).score(["a"])

    def test_one_string_is_not_taken_for_its_letters(self):
        with self.assertRaisesRegex(mlm.UserError, "brackets"):
            model().score("the cat")

    def test_the_command_prints_a_line_for_each_line(self):
        piped = io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"\xef\xbb\xbfit is\r\n\r\na\r\n")))
        with mock.patch("sys.stdin", piped):
            found = [json.loads(line) for line in command("--data=-", "--json").out.splitlines()]
        self.assertEqual([line["text"] for line in found], ["it is", "", "a"])
        self.assertEqual([token["token"] for token in found[0]["tokens"]], list("itis"))
        score, text = command("it is", "--within_word").out.split("\t")
        self.assertEqual(text, "it is\n")
        self.assertAlmostEqual(float(score), direct("it is", True).sum(), delta=1e-3)


class PairsTest(parameterized.TestCase):
    def file(self, name, lines):
        return Path(self.create_tempfile(name, "\n".join(lines) + "\n"))

    def test_accuracy_is_counted_by_phenomenon_in_blimps_format(self):
        names = ("sentence_good", "sentence_bad", "linguistics_term")
        file = self.file("pairs.jsonl", [json.dumps(dict(zip(names, p, strict=True))) for p in PAIRS])
        right = [direct(good).sum() > direct(bad).sum() for good, bad, _ in PAIRS]
        self.assertBetween(sum(right), 1, 4)
        self.assertEqual(
            json.loads(command(f"--data={file}", "--json").out),
            {
                "examples": 5,
                "accuracy": np.mean(right),
                "phenomena": {
                    "agreement": {"examples": 3, "accuracy": np.mean(right[:3])},
                    "order": {"examples": 2, "accuracy": np.mean(right[3:])},
                },
            },
        )
        self.assertEqual(model().score_pairs(file), model().score_pairs(PAIRS))

    def test_named_columns_decide_which_is_the_good_one(self):
        file = self.file("pairs.csv", ["first;second", *(f"{good};{bad}" for good, bad, _ in PAIRS)])
        with self.assertRaisesRegex(mlm.UserError, "not clear whether the row .* is the header"):
            model().score_pairs(file)
        turned = command(f"--data={file}", "--column=second", "--pair_column=first").out
        self.assertEqual(turned.split()[-3:], ["all", "5", f"{1 - model().score_pairs(PAIRS).accuracy:.1%}"])

    def test_sentences_with_the_same_tokens_are_a_miss_either_way(self):
        self.assertEqual(model().score_pairs([("A cat", "a cat"), ("a cat", "A cat")] * 3).accuracy, 0)

    def test_an_empty_sentence_is_named(self):
        result = command(f"--data={self.file('pairs.csv', ['good,bad', 'he is,he are', 'she is,'])}")
        self.assertEqual(result.status, 2)
        self.assertIn("line 3: 'bad' is empty", result.err)


if __name__ == "__main__":
    absltest.main()
