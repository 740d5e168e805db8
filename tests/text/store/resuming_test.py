import errno
import gzip
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text.corpus import Corpus
from mlm.text.readers import plain
from mlm.text.store import prepare as preparing
from mlm.text.store import token_store
from mlm.text.store.prepare import prepare
from mlm.text.store.repeats import RepeatMeter
from tests.text.store.prepare_test import ROOT, WordHasher, sentences

SMALL = [
    (preparing, "BATCH_CHARACTERS", 1500),
    (token_store, "SHARD_TOKENS", 500),
    (plain, "PART_CHARACTERS", 300),
    (preparing, "RepeatMeter", lambda: RepeatMeter(capacity=32)),
]


class Interrupting(WordHasher):
    """Keeps the texts that it is given, and is interrupted at the batch `last`."""

    def __init__(self, last=None):
        super().__init__()
        self.last, self.given = last, []

    def encode_batch(self, texts):
        if texts == self.last:
            raise KeyboardInterrupt
        self.given.append(texts)
        return super().encode_batch(texts)


def content_of(store):
    return {path.name: path.read_bytes() for path in store.directory.iterdir()}


class ResumingTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        for patch in SMALL:
            self.enter_context(mock.patch.object(*patch))
        self.folder = Path(self.create_tempdir().full_path)
        (text := self.folder / "text").mkdir()
        (text / "a.txt").write_text("\n".join([*sentences(40, 1), "~", *sentences(20, 1)]))
        (text / "b.csv").write_text('id,text\n1,"Two\nlines"\n\n4,last\n')
        (text / "c.txt.gz").write_bytes(gzip.compress(" ".join(["~ " * 1500, *sentences(50, 2)]).encode()))
        (text / "d.txt").write_text(" \n")
        rows = (json.dumps({"text": line * (number % 9 > 0)}) for number, line in enumerate(sentences(60, 3)))
        (text / "e.jsonl").write_text("\n".join(rows))
        self.corpus, tokenizer = Corpus.find(str(text)), Interrupting()
        self.use_cache("unbroken")
        with mock.patch.object(preparing, "_BATCHES_AT_ONCE", 1):  # So that they are noted in order.
            self.unbroken, self.batches = content_of(prepare(self.corpus, tokenizer)), tokenizer.given
        self.use_cache("broken")

    def use_cache(self, name):
        self.enter_context(mock.patch.dict(os.environ, MLM_CACHE=str(self.folder / name)))

    def interrupt(self, batch):
        with (
            mock.patch.object(preparing, "SECONDS_BETWEEN_CHECKPOINTS", 0),
            self.assertRaises(KeyboardInterrupt),
        ):
            prepare(self.corpus, Interrupting(last=self.batches[batch]))

    def kept(self):
        (kept,) = (self.folder / "broken/stores").iterdir()
        return kept

    def test_from_any_batch_only_the_rest_is_tokenized_and_the_bytes_are_those_of_an_unbroken_run(self):
        self.assertGreater(len(self.batches), 10)
        for batch in range(len(self.batches)):
            self.use_cache(f"at {batch}")
            self.interrupt(batch)
            self.assertEqual(content_of(prepare(self.corpus, tokenizer := Interrupting())), self.unbroken)
            self.assertCountEqual(tokenizer.given, self.batches[batch:])

    def test_finished_files_are_not_read_again_after_several_interruptions(self):
        for batch in (2, 6, -1):
            self.interrupt(batch)
        with mock.patch.object(Corpus, "parts_of", autospec=True, side_effect=Corpus.parts_of) as reading:
            self.assertEqual(content_of(prepare(self.corpus, WordHasher())), self.unbroken)
        self.assertEqual([call.args[1].name for call in reading.call_args_list], ["e.jsonl"])

    @parameterized.product(
        name=["tokens-00000.bin", "tokens-00002.bin", "offsets.bin", "checkpoint.npz"],
        damage=[lambda data: data[:-3], lambda data: bytes(len(data)), lambda data: data + b"more"],
    )
    def test_a_draft_that_lost_or_gained_bytes_still_ends_in_the_right_store(self, name, damage):
        self.interrupt(-2)
        (self.kept() / name).write_bytes(damage((self.kept() / name).read_bytes()))
        self.assertEqual(content_of(prepare(self.corpus, WordHasher())), self.unbroken)

    def test_a_full_disk_keeps_the_work_and_says_where_and_so_does_preparing_other_text(self):
        full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with (
            self.assertLogs("mlm") as logs,
            mock.patch.object(token_store, "write_json", side_effect=full),
            self.assertRaisesRegex(UserError, "No space left"),
        ):
            prepare(self.corpus, WordHasher())
        self.assertIn(f"kept in {self.kept()}", logs.output[-1])
        prepare(self.corpus, WordHasher(999))
        self.assertEqual(content_of(prepare(self.corpus, tokenizer := WordHasher())), self.unbroken)
        self.assertLess(tokenizer.batches, len(self.batches) / 2)

    def test_a_killed_process_leaves_its_finished_shards_and_no_lock(self):
        script = (
            "from tests.text.store.resuming_test import *\n"
            "for patch in SMALL: setattr(*patch)\n"
            "append = token_store.StoreWriter._append\n"
            "def dying(writer, name, path, values):\n"
            "    append(writer, name, path, values)\n"
            "    if path.name == 'tokens-00003.bin': os.kill(os.getpid(), signal.SIGKILL)\n"
            "token_store.StoreWriter._append = dying\n"
            "prepare(Corpus.find(sys.argv[1]), WordHasher())"
        )
        command = [sys.executable, "-c", script, self.corpus.source]
        self.assertEqual(subprocess.run(command, cwd=ROOT, capture_output=True).returncode, -signal.SIGKILL)
        written = {path.name: path.stat().st_mtime_ns for path in self.kept().glob("tokens-0000[01].bin")}
        store = prepare(self.corpus, tokenizer := WordHasher())
        self.assertEqual(content_of(store), self.unbroken)
        self.assertLen(written, 2)
        self.assertEqual({name: (store.directory / name).stat().st_mtime_ns for name in written}, written)
        self.assertLess(tokenizer.batches, len(self.batches) / 2)


if __name__ == "__main__":
    absltest.main()
