"""Damage to the cache, a cache that cannot be written, and pruning. Stores and indexes have more tests."""

import contextlib
import errno
import gc
import json
import os
import time
import types
from pathlib import Path
from unittest import mock

from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.text import cache, demo, digests
from mlm.text.corpus import Corpus
from mlm.text.store.prepare import prepare
from mlm.text.tokenizers import TokenizerSettings
from mlm.text.tokenizers.cache import trained_tokenizer
from tests.inference.search_test import model
from tests.text.store.prepare_test import WordHasher, sentences
from tests.toy_run import command

KEY = "0123456789abcdef" * 2


def content_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def read_only():
    """Permissions would not stop root. Every write here begins by making a directory, or opens with `os`."""
    refusal, real_open = OSError(errno.EROFS, os.strerror(errno.EROFS)), os.open

    def only_to_read(path, flags, *rest, **options):
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise refusal
        return real_open(path, flags, *rest, **options)

    with (
        mock.patch.object(os, "open", only_to_read),
        mock.patch.object(os, "mkdir", side_effect=refusal),
        mock.patch.object(os, "utime", side_effect=refusal),
    ):
        yield


class CacheTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.root = Path(self.create_tempdir())
        self.enter_context(mock.patch.dict(os.environ, MLM_CACHE=str(self.root)))
        self.enter_context(mock.patch.object(demo, "_installed", return_value=([], [])))
        self.enter_context(mock.patch.object(demo, "_documents", lambda _: iter(sentences(200))))
        self.file = Path(self.create_tempfile("a.txt", "\n".join(sentences(20))))

    def demo(self):
        return [path.read_text() for path in demo.demo_corpus()]

    def tokenizers(self):
        text = types.SimpleNamespace(fingerprint="sample", documents=lambda: sentences(50))
        return trained_tokenizer(text, TokenizerSettings(kind="bpe", size=280)).fingerprint

    def digests(self):
        with mock.patch.multiple(digests, SMALLEST_REMEMBERED_BYTES=0, SETTLING_SECONDS=-1):
            return digests.file_digest(self.file)

    def stores(self):
        return self.store().tokens[:].tolist()

    def store(self):
        return prepare(Corpus.find(str(self.file)), WordHasher())

    def indexes(self):
        return list(model().index(self.file).search(["word"], top=20))

    def fill(self):
        results = [self.demo(), self.tokenizers(), self.digests(), self.stores(), self.indexes()]
        gc.collect()  # So that no store is held.
        return results

    def listed(self, *flags):
        result = command("cache", "--json", *flags)
        self.assertEqual(result.status, 0, result.err)
        return json.loads(result.out)["entries"]

    def write(self, name, content=b"mine"):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    @parameterized.parameters(
        ("demo", b"word1"), ("tokenizers", b'"wor'), ("digests", b'"digest": "'), ("indexes", b"word1")
    )
    def test_an_entry_that_is_cut_zeroed_or_altered_is_made_again(self, kind, landmark):
        expected = getattr(self, kind)()
        path, whole = max(content_of(self.root / kind).items(), key=lambda item: len(item[1]))
        middle, at = len(whole) // 2, whole.index(landmark) + len(landmark)
        zeroed = whole[:middle] + bytes(64) + whole[middle + 64 :]
        for damaged in (b"", whole[:middle], zeroed, whole[:at] + b"Z" + whole[at + 1 :]):
            path.unlink()
            path.write_bytes(damaged)
            self.assertEqual(getattr(self, kind)(), expected)
            self.assertEqual(path.read_bytes(), whole)

    def test_a_file_in_place_of_a_directory_is_damage_too(self):
        directory = self.store().directory
        directory.rename(self.root / "elsewhere")
        directory.write_bytes(b"")
        self.assertEqual(self.store().report.documents, 20)

    def test_a_read_only_cache_serves_what_it_has_and_names_the_cure_for_the_rest(self):
        expected, before = self.fill(), content_of(self.root)
        with read_only():
            self.assertEqual(self.fill(), expected)
            self.assertLen(self.listed(), 5)
            with self.assertRaisesRegex(UserError, "cannot write .*Read-only.* Set MLM_CACHE"):
                prepare(Corpus.find(str(self.file)), WordHasher(99))
        self.assertEqual(content_of(self.root), before)

    def test_pruning_goes_by_last_use_and_by_kind(self):
        self.fill()
        for entry in self.listed():
            os.utime(entry["path"], (then := time.time() - 40 * 86_400, then))
        self.assertEmpty(self.listed("--prune", "--days=50"))
        self.tokenizers(), self.indexes(), self.digests()
        self.assertEqual([entry["kind"] for entry in self.listed("--prune", "--kind=demo")], ["demo"])
        self.assertRegex(command("cache", "--prune").out, r"stores/\w{32} .*\nRemoved 1 entry unused for 30")
        self.assertEqual([entry["kind"] for entry in self.listed()], ["tokenizers", "indexes", "digests"])
        self.assertEqual(command("cache", "--prune", "--days=nan").status, 2)

    def test_pruning_everything_leaves_what_is_not_ours(self):
        names = ["notes.txt", "stores/shop.csv", f"stores/{KEY}/manifest.json", f"stores/{KEY}/photo.jpg"]
        names += ["stores/.mine.partial/a", "tokenizers/mine/mlm_tokenizer.json", "compiled/my-cache"]
        names += [f"indexes/{KEY}.arrow", f"digests/{KEY}.json", "demo/train.txt", "kept/train.txt"]
        theirs = {self.write(name): b"mine" for name in names}
        (link := self.root / "demo" / KEY).symlink_to(self.root / "kept")
        self.fill()
        for folder in ("compiled", "compiled/cpython-311"):
            self.write(f"{folder}/jit_step-{KEY * 2}-cache")
        self.assertLen(self.listed("--prune", "--days=0"), 7)
        self.assertEqual({path: data for path, data in content_of(self.root).items() if data}, theirs)
        self.assertTrue(link.exists())

    def test_what_is_being_read_or_built_is_not_pruned(self):
        store, draft = self.store(), self.write(f"stores/.{KEY}.partial/offsets.bin")
        with cache.builder_lock(self.root / "stores" / KEY):
            self.assertEmpty(self.listed("--prune", "--days=0"))
        self.assertTrue(draft.exists())
        self.assertLen(store.tokens[:], store.report.tokens)
        del store
        self.assertLen(self.listed("--prune", "--days=0"), 1)

    def test_any_command_sweeps_dead_drafts_but_not_one_that_can_be_resumed(self):
        dead = self.write(f"stores/.{KEY}.partial/offsets.bin")
        kept = self.write(f"stores/.{KEY[::-1]}.partial/{cache.CHECKPOINT}")
        (entry,) = self.listed()
        self.assertEqual((entry["path"], entry["unfinished"], entry["bytes"]), (str(kept.parent), True, 4))
        self.assertFalse(dead.parent.exists())


if __name__ == "__main__":
    absltest.main()
