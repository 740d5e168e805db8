import json
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text.tokenizers.coverage import unknown_letters, unknown_words
from tests import task_models, toy_run
from tests.text.tokenizers.truncation_test import tokenizer_of

GEORGIAN = ["კარგი დღე.", "ცუდი ამინდი, ქარი.", "დიდი სახლი?", "პატარა ბაღი."]


def share(kind, text):
    tokenizer = tokenizer_of(kind)
    return unknown_words(tokenizer, np.bincount(tokenizer.encode(text).ids, minlength=tokenizer.size))


class CoverageTest(parameterized.TestCase):
    @parameterized.parameters(("wordpiece", 1), ("t5", 1), ("sentencepiece", 0), ("bpe", 0))
    def test_spaces_numbers_and_punctuation_do_not_hide_an_unknown_script(self, kind, expected):
        self.assertEqual(share(kind, "კარგი, დღე ... 12 (ქარი)!"), expected)
        self.assertEqual(unknown_letters(tokenizer_of(kind), ["კარგი, დღე 12", "", "3"]), expected)
        self.assertEqual(share(kind, ""), 0)

    def test_a_word_in_many_pieces_counts_once(self):
        self.assertEqual(share("wordpiece", "kalomiterunsapovedri დღე დღე დღე"), 0.75)

    @parameterized.parameters("wordpiece", "t5")
    def test_an_unknown_phrase_weighs_by_its_letters_and_each_text_the_same(self, kind):
        texts = ["ka კარგიდღეცუდი lo", "mi " * 300]
        self.assertEqual(unknown_letters(tokenizer_of(kind), texts), 12 / 16 / 2)

    def test_fine_tuning_is_refused_before_anything_is_written(self):
        rows = (
            {"text": f"{a} {b} {c}", "label": "ab"[a < b]}
            for a in GEORGIAN
            for b in GEORGIAN
            for c in GEORGIAN
        )
        data = self.create_tempfile("rows.jsonl", "\n".join(map(json.dumps, rows))).full_path
        result = toy_run.command(
            "--config=classify",
            f"--config.init={task_models.saved('bare')[0]}",
            f"--config.data.train={data}",
            f"--config.data.length={task_models.LENGTH}",
            f"--workdir={(workdir := toy_run.scratch() / 'run')}",
        )
        self.assertEqual(result.status, 2)
        self.assertIn("100% of the letters in data.train become the unknown token", result.err)
        self.assertFalse(workdir.exists())

    def test_unknown_targets_are_refused_too(self):
        task = task_models.task_of(task_models.loaded("single").loaded)
        self.enter_context(mock.patch.object(task, "texts", tuple))
        task.check_coverage([("a b c", "d e")])
        with self.assertRaisesRegex(UserError, "100% of the letters in text 2 of"):
            task.check_coverage([("a b c " * 20, GEORGIAN[0])])

    @parameterized.parameters("single", "tag", "answer")
    def test_predicting_keeps_every_row_and_gives_the_share(self, kind):
        inputs = [(text, text) for text in GEORGIAN] if kind == "answer" else GEORGIAN
        with self.assertLogs("mlm", "WARNING") as logs:
            self.assertLen(list(task_models.loaded(kind).predict(inputs)), len(GEORGIAN))
        self.assertIn("100% of the words in the inputs are unknown", logs.output[-1])


if __name__ == "__main__":
    absltest.main()
