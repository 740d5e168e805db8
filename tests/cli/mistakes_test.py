import contextlib
import errno
import os
from pathlib import Path
from unittest import mock

import jax
from absl.testing import absltest, parameterized

from tests import toy_run
from tests.toy_run import command

BAD_FILES = {
    "empty.txt": b"",
    "blank.txt": b" \n\n",
    "latin.txt": b"fine\ncaf\xe9\n",
    "table.csv": b"id,text\n1,some words\n",
    "cut.txt.gz": b"\x1f\x8b\x08\x00",
    "short.txt": b"the cat\n",
    "broken.py": b"import mlm\n\ndef get_config():\n    mlm.default_config().train.bach = 3\n",
}


class MistakesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(contextlib.chdir(toy_run.scratch()))
        for name, content in BAD_FILES.items():
            Path(name).write_bytes(content)

    def assert_refused(self, result, *named):
        self.assertEqual((result.status, result.out), (2, ""), result.err)
        message = result.err[result.err.index("error: ") :]
        self.assertLessEqual(len(message.splitlines()), 2)
        for words in named:
            self.assertIn(words, message)

    @parameterized.product(
        [
            {"name": "missing.txt", "cause": "does not exist"},
            {"name": "empty.txt", "cause": "is empty"},
            {"name": "blank.txt", "cause": "holds no text"},
            {"name": "latin.txt", "cause": "line 2"},
            {"name": "table.csv", "cause": "has no column 'txt'"},
            {"name": "cut.txt.gz", "cause": "cut short"},
        ],
        verb=["train", "prepare", "show", "tokenizer", "eval"],
    )
    def test_a_bad_file_is_named_by_every_verb_that_reads_text(self, verb, name, cause):
        if verb in ("tokenizer", "eval"):
            target = "--out=new" if verb == "tokenizer" else f"--model={toy_run.unbroken()[0]}"
            result = command(verb, target, f"--data={name}", "--column=txt")
        else:
            result = command(verb, *toy_run.flags({"data.train": name, "data.column": "txt"}))
        self.assert_refused(result, name, cause)
        self.assertCountEqual([path.name for path in Path().iterdir()], BAD_FILES)

    @parameterized.parameters(
        ({"train.bach": 8}, "did you mean train.batch?"),
        ({"train.batch": 0}, "train.batch=0"),
        ({"train.batch": "many"}, "train.batch=many"),
        ({"train.micro_batch": 5}, "train.micro_batch=5"),
        ({"train.minutes": 1}, "train.steps=24 and train.minutes=1"),
        ({"masking.rate": 15}, "masking.rate=15"),
        ({"model.heads": 3}, "model.heads=3"),
        ({"model.vocab_size": 10}, "model.vocab_size"),
        ({"objective": "masked_ml"}, "did you mean masked_lm?"),
        ({"tokenizer.kind": "wordpeice"}, "did you mean wordpiece?"),
        ({"tokenizer.size": 32_000}, "tokenizer.size=32000"),
        ({"tokenizer.path": "./nowhere"}, "nowhere"),
        ({"init": "./nowhere"}, "nowhere"),
        ({"data.encoding": "klingon"}, "data.encoding=klingon"),
        ({"data.train": "short.txt", "data.valid": None}, "data.valid"),
        ({"compute.attention": "fused"}, "compute.attention=fused"),
    )
    def test_a_bad_setting_is_named_before_training_and_leaves_no_work_directory(self, changes, named):
        self.assert_refused(command(*toy_run.flags(changes), "--workdir=run"), named)
        self.assertCountEqual([path.name for path in Path().iterdir()], BAD_FILES)

    @parameterized.parameters(
        ("fil", "did you mean fill?"),
        ("train", "--config"),
        ("--config=mlm_bse", "did you mean mlm_base?"),
        ("--config=~nobody-at-all/x.py", "there is no config"),
        ("--config=mlm_base:tyni", "tyni"),
        ("--config=broken.py", "broken.py, line 4"),
        ("--config=mlm_base --train.batch=8", "--config.train.batch=8"),
        ("--config=mlm_base --work=x", "--work=x"),
        ("--config=mlm_base --config.data.train=short.txt table.csv", "quotes"),
        ("--config=mlm_base --config.data.train=", "data.train"),
        ("--config=mlm_base --config.data.train", "data.train"),
        ("show --config=mlm_base --rows=-1", "--rows=-1"),
        ("tokenizer", "--data and --out"),
        ("tokenizer --data=short.txt --out=.", "already holds"),
        ("fill --model=./nowhere [MASK]", "nowhere"),
        ("fill --model=. [MASK]", "config.json"),
        ("fill --model=short.txt [MASK]", "short.txt"),
        (f"fill --model={'x' * 300} [MASK]", "too long"),
        ("fill --model=M unmasked", "[MASK]"),
        ("fill --model=M [MASK] --top=0", "top=0"),
        ("eval --model=M", "--data"),
        ("eval --model=M --data=short.txt --length=2", "length=2"),
    )
    def test_a_bad_command_line_is_explained(self, line, named):
        words = [f"--model={toy_run.unbroken()[0]}" if w == "--model=M" else w for w in line.split()]
        self.assert_refused(command(*words), named)

    @parameterized.product(
        verb=["search", "score", "predict", "fill", "tokenizer"],
        flag=["--qeury=two words", "-top=3 x", "\u2014top=3", "\u2013json", "--top 3"],
    )
    def test_an_unknown_flag_is_never_a_text(self, verb, flag):
        self.assert_refused(command(verb, "--model=unread", flag), f"there is no flag {flag}")

    def test_a_text_may_begin_with_a_hyphen_and_after_two_may_be_anything(self):
        for texts in (["-very good"], ["--", "--qeury=two words"]):
            self.assertEqual(command("tokenizer", f"--model={toy_run.unbroken()[0]}", *texts).status, 0)

    @parameterized.parameters("fill", "tokenizer")
    def test_two_texts_are_never_joined(self, verb):
        self.assert_refused(command(verb, "--model=unread", "a [MASK]", "b [MASK]"), "one text", "quotes")

    def test_running_out_of_memory_names_the_settings_to_lower(self):
        def exhaust(*_):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 80 GB")

        with toy_run.on_each_step(exhaust):
            result = toy_run.train("run")
        self.assertEqual(result.status, 2)
        self.assertRegex(result.err, r"error: out of memory.*\n  --config.train.micro_batch=8")

    def test_output_to_a_full_disk_is_reported(self):
        with mock.patch("json.dumps", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))):
            result = command("tokenizer", "--json", f"--model={toy_run.unbroken()[0]}")
        self.assert_refused(result, "No space left on device")


if __name__ == "__main__":
    absltest.main()
