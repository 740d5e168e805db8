import os
import shutil
from pathlib import Path
from unittest import mock

import hypothesis
import numpy as np
from absl.testing import absltest
from hypothesis import strategies

from mlm.errors import UserError
from mlm.files import read_json, write_json
from mlm.text.corpus import Corpus
from mlm.text.store import token_store
from mlm.text.store.prepare import prepare
from mlm.text.store.token_store import MANIFEST, Report, TokenStore
from tests.text.store.prepare_test import WordHasher, documents_of

FORMAT_1 = Path(__file__).with_name("store_of_format_1")


class TokenStoreTest(absltest.TestCase):
    def store(self, ids, shard_tokens=2000):
        directory = Path(self.create_tempdir().full_path)
        with mock.patch.object(token_store, "SHARD_TOKENS", shard_tokens):
            writer = token_store.StoreWriter(directory, vocabulary=len(ids))
            writer.add(ids, np.array([0]))
            writer.finish(Report(1, len(ids), 0.0, 0.0, {}))
        return TokenStore(directory)

    @hypothesis.settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @hypothesis.given(
        strategies.integers(1, 40), strategies.integers(1, 12), strategies.lists(strategies.slices(45))
    )
    def test_slices_are_those_of_one_array_however_it_is_sharded(self, length, shard_tokens, spans):
        ids = np.arange(length)
        store = self.store(ids, shard_tokens)
        self.assertLen(list(store.directory.glob("tokens-*.bin")), -(-length // shard_tokens))
        self.assertEqual(store.fingerprint, self.store(ids).fingerprint)
        store.verify()
        for span in spans:
            np.testing.assert_array_equal(store.tokens[span.start : span.stop], ids[span.start : span.stop])

    def test_open_files_are_bounded_and_closed_with_the_store(self):
        before = len(list(Path("/dev/fd").iterdir()))
        store = self.store(np.arange(300), shard_tokens=2)
        with mock.patch.object(token_store, "MAX_OPEN_FILES", 5):
            np.testing.assert_array_equal(store.tokens[:], np.arange(300))
        self.assertLessEqual(len(list(Path("/dev/fd").iterdir())), before + 5 + 1)
        del store
        self.assertLessEqual(len(list(Path("/dev/fd").iterdir())), before)

    def test_a_shard_that_goes_missing_or_short_is_named(self):
        store = self.store(np.arange(5000))
        os.truncate(store.directory / "tokens-00001.bin", 10)
        (store.directory / "tokens-00002.bin").unlink()
        for start, message in [(2000, "00001.bin: it was cut short"), (4000, "00002.bin: No such file")]:
            with self.assertRaisesRegex(UserError, message):
                store.tokens[start : start + 100]
        with self.assertRaisesRegex(UserError, "damaged .*tokens-00001.bin holds 10 bytes, not 4,000"):
            TokenStore(store.directory)

    def test_a_newer_format_is_refused(self):
        manifest = self.store(np.arange(9)).directory / MANIFEST
        write_json(manifest, read_json(manifest) | {"version": 3})
        with self.assertRaisesRegex(UserError, "format 3, .* upgrade mlm"):
            TokenStore(manifest.parent)

    def test_a_store_of_format_1_is_reused_and_has_the_fingerprint_of_a_new_one(self):
        """The store, its name and the two fingerprints come from the last release that wrote format 1."""
        folder = Path(self.create_tempdir().full_path)
        corpus = Corpus.find(
            self.create_tempfile(content="the first document\nand a second ? one\n").full_path
        )
        self.assertEqual(corpus.fingerprint, "c6e77d7e7537fbfbec225490700de8b6")
        shutil.copytree(FORMAT_1, folder / "old/stores/877569377baf8118b037382ddf7b2d03")
        for cache, batches in [("old", 0), ("new", 1)]:
            with mock.patch.dict(os.environ, MLM_CACHE=str(folder / cache)):
                store = prepare(corpus, tokenizer := WordHasher(16))
            self.assertEqual(tokenizer.batches, batches)
            self.assertEqual(documents_of(store), [[9, 12, 10], [14, 6, 8, 4, 8]])
            self.assertEqual(store.fingerprint, "8bb129d428d6fb0421bdeb9e492f2923")


if __name__ == "__main__":
    absltest.main()
