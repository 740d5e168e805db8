import errno
import os
import random
import signal
import subprocess
import sys
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

from mlm import console
from mlm.errors import UserError
from mlm.files import cache_root
from mlm.text.corpus import Corpus
from mlm.text.readers import plain
from mlm.text.store import prepare as preparing
from mlm.text.store.prepare import prepare
from mlm.text.tokenizers.base import SpecialIds

ROOT = Path(__file__).resolve().parents[3]


class WordHasher:
    """One token a word; `?` is unknown and `~` gives no token. It counts the batches it is given."""

    special = SpecialIds(pad=0, start=1, end=2, mask=3, unknown=4)
    kind = "bpe"

    def __init__(self, size=1000):
        self.size, self.fingerprint, self.batches = size, str(size), 0
        self.is_text = np.arange(size) > 4

    def surface(self, token_id):
        return " word"

    def ids(self, text):
        words = [word for word in text.split() if word != "~"]
        return [4 if word == "?" else 5 + zlib.crc32(word.encode()) % (self.size - 5) for word in words]

    def encode_batch(self, texts):
        self.batches += 1
        ids = [self.ids(text) for text in texts]
        return np.array([i for row in ids for i in row], np.int32), np.array([len(row) for row in ids])


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(f"word{rng.randrange(500)}" for _ in range(rng.randint(3, 20))) for _ in range(count)]


def documents_of(store):
    return [ids.tolist() for ids in np.split(store.tokens[:], store.offsets[1:-1])]


class PrepareTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.create_tempdir().full_path)
        self.enter_context(mock.patch.dict(os.environ, MLM_CACHE=str(self.folder / "cache")))
        self.enter_context(mock.patch.object(preparing, "BATCH_CHARACTERS", 2000))

    def corpus(self, lines, name="corpus.txt", **options):
        (self.folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
        return Corpus.find(str(self.folder / name), **options)

    def stores(self):
        return sorted((cache_root() / "stores").iterdir())

    def in_new_process(self, statement=""):
        script = (
            "import os, sys; from tests.text.store.prepare_test import *; tokenizer = WordHasher()\n"
            f"{statement}\n"
            "prepare(Corpus.find(sys.argv[1]), tokenizer)\n"
            "print(tokenizer.batches, sorted({'jax', 'pyarrow'} & set(sys.modules)))"
        )
        command = [sys.executable, "-c", script, str(self.folder / "corpus.txt")]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)

    @parameterized.parameters((1000, np.uint16), (65_536, np.uint16), (250_000, np.uint32))
    def test_store_holds_every_document_in_order(self, size, dtype):
        lines, tokenizer = sentences(300), WordHasher(size)
        store = prepare(self.corpus(lines), tokenizer)
        self.assertEqual(documents_of(store), [tokenizer.ids(line) for line in lines])
        self.assertEqual((store.tokens.dtype, store.offsets.dtype), (dtype, np.int64))
        self.assertEqual((store.report.documents, store.report.tokens), (300, len(store.tokens)))
        np.testing.assert_array_equal(store.counts, np.bincount(store.tokens[:], minlength=size))

    def test_a_document_read_in_parts_is_stored_whole(self):
        lines, tokenizer = ["~ " * 200 + " ".join(sentences(100)), "~ " * 200, "the end"], WordHasher()
        with mock.patch.object(plain, "PART_CHARACTERS", 50):
            store = prepare(self.corpus(lines), tokenizer)
        self.assertEqual(documents_of(store), [tokenizer.ids(lines[0]), tokenizer.ids(lines[2])])
        self.assertEqual(store.report.dropped, {"documents without tokens": 1})

    def test_everything_left_out_is_counted_with_its_reason(self):
        rows = ['{"text": "kept"}', "", '{"text": " "}', '{"text": null}', '{"id": 1}', '{"text": "~"}']
        report = prepare(self.corpus([*rows, r'{"text": "cut \ud83d"}'], "a.jsonl"), WordHasher()).report
        expected = {
            "blank lines": 1,
            "empty records": 1,
            "records without 'text'": 2,
            "records with half a surrogate pair": 1,
            "documents without tokens": 1,
        }
        self.assertEqual((report.documents, report.dropped), (1, expected))

    def test_a_corpus_without_tokens_is_refused(self):
        with self.assertRaisesRegex(UserError, "gives no tokens"):
            prepare(self.corpus(["~ ~"]), WordHasher())
        self.assertEmpty(self.stores())

    def test_a_high_unknown_share_is_warned_of(self):
        with self.assertLogs("mlm", "WARNING") as logs:
            store = prepare(self.corpus(["one ? three four"]), WordHasher())
        self.assertEqual(store.report.unknown_share, 0.25)
        self.assertIn("25.0% of the tokens are unknown", logs.output[0])

    def test_text_that_is_mostly_unknown_is_refused_every_time(self):
        for _ in range(2):
            with self.assertRaisesRegex(UserError, "75% of the words in .*corpus.txt become the unknown"):
                prepare(self.corpus(["one ? ? ?"]), WordHasher())

    def test_a_line_repeated_inside_distinct_documents_is_reported(self):
        lines, notice = sentences(3000), "Subscribe to our newsletter for more stories like this one."
        corpus = self.corpus([f"{line}\n{notice}\n" for line in lines])
        with self.assertLogs("mlm", "WARNING") as logs:
            store = prepare(corpus, WordHasher())
        expected = 2999 * len(notice) / (3000 * len(notice) + sum(map(len, lines)))
        self.assertAlmostEqual(store.report.repeated_share, expected)
        self.assertIn("repeats earlier lines", logs.output[0])

    def test_a_new_process_reuses_the_store_without_jax_or_arrow(self):
        store = prepare(self.corpus(sentences(50)), WordHasher())
        result = self.in_new_process()
        self.assertEqual(result.stdout, "0 []\n", result.stderr)
        self.assertIn("Reusing", result.stderr)
        self.assertIn(store.report.describe(), result.stderr)

    def test_other_text_or_another_tokenizer_under_the_same_names_rebuilds(self):
        stores = [
            prepare(self.corpus(["the cat"]), WordHasher()),
            prepare(self.corpus(["the dog"]), WordHasher()),
            prepare(self.corpus(["the dog"]), WordHasher(999)),
        ]
        self.assertLen({store.fingerprint for store in stores}, 3)
        self.assertEqual(documents_of(stores[1]), [WordHasher().ids("the dog")])

    @parameterized.product(
        name=["tokens-00000.bin", "offsets.bin", "counts.bin", "manifest.json"],
        damage=[lambda data: data[:-3], lambda data: bytes(len(data)), lambda data: b""],
    )
    def test_a_damaged_store_is_rebuilt(self, name, damage):
        corpus = self.corpus(sentences(20))
        store = prepare(corpus, WordHasher())
        expected, path = documents_of(store), store.directory / name
        path.write_bytes(damage(path.read_bytes()))
        with self.assertLogs("mlm", "WARNING"):
            self.assertEqual(documents_of(prepare(corpus, WordHasher())), expected)

    def test_what_a_killed_process_left_is_cleared_by_the_next(self):
        self.corpus(sentences(50))
        killed = self.in_new_process("tokenizer.encode_batch = lambda texts: os.kill(os.getpid(), 9)")
        self.assertEqual(killed.returncode, -signal.SIGKILL)
        self.assertEndsWith(self.stores()[0].name, ".partial")
        store = prepare(self.corpus(["some other text"]), WordHasher())
        self.assertEqual(self.stores(), [store.directory])

    def test_of_two_processes_only_one_does_the_work(self):
        self.corpus(sentences(50))
        slowly = (
            "import time; ids = tokenizer.ids; tokenizer.ids = lambda text: time.sleep(0.01) or ids(text)"
        )
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(self.in_new_process, [slowly, slowly]))
        self.assertCountEqual([result.stdout for result in results], ["0 []\n", "1 []\n"])
        self.assertLen(self.stores(), 1)

    def test_a_full_disk_gives_a_short_message_and_leaves_nothing(self):
        full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with (
            mock.patch.object(Path, "write_bytes", side_effect=full),
            self.assertRaisesRegex(UserError, "^cannot write .*stores.*: No space left on device.$"),
        ):
            prepare(self.corpus(sentences(50)), WordHasher())
        self.assertEmpty(self.stores())

    def test_text_that_changes_meanwhile_is_not_cached(self):
        corpus, tokenizer = self.corpus(["before"]), WordHasher()
        tokenizer.ids = lambda text: [corpus.files[0].write_text("after")]
        with self.assertRaisesRegex(UserError, "changed while it was being read"):
            prepare(corpus, tokenizer)
        self.assertEmpty(self.stores())

    def test_progress_is_shown(self):
        with mock.patch.object(console, "SECONDS_BETWEEN_PLAIN_LINES", 0), self.assertLogs("mlm") as logs:
            prepare(self.corpus(sentences(500)), WordHasher())
        self.assertRegex("\n".join(logs.output), r"Tokenizing: (\d+)/\1 KiB")

    @parameterized.named_parameters(("many_documents", "\n\n"), ("one_document", "\n"), ("one_line", " "))
    def test_memory_is_level_on_twenty_times_the_text(self, separator):
        class CharacterCounter(WordHasher):
            def encode_batch(self, texts):
                lengths = np.array([len(text) // 4 + 1 for text in texts])
                return np.full(lengths.sum(), 5), lengths

        self.enter_context(mock.patch.object(preparing, "BATCH_CHARACTERS", 20_000))
        self.enter_context(mock.patch.object(plain, "PART_CHARACTERS", 20_000))
        peaks = []
        for count in (500, 10_000):
            text = separator.join(f"{index} " + "long words " * 200 for index in range(count))
            corpus = self.corpus([text], documents="paragraph")
            tracemalloc.start()
            prepare(corpus, CharacterCounter())
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        self.assertLess(peaks[1], 1.2 * peaks[0])


if __name__ == "__main__":
    absltest.main()
