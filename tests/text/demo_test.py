import os
import sys
from pathlib import Path
from unittest import mock

from absl.testing import absltest

from mlm.text import demo
from mlm.text.corpus import Corpus


class DemoCorpusTest(absltest.TestCase):
    def test_there_is_enough_prose_and_none_of_the_held_out_part_is_in_it(self):
        imported = set(sys.modules)
        train, valid = ("\n".join(Corpus.find(str(path)).documents()) for path in demo.demo_corpus())
        self.assertNoCommonElements(set(sys.modules) - imported, demo.PACKAGES)
        self.assertGreater(len(train.split()), 600_000)
        self.assertBetween(len(valid) / len(train), 0.015, 0.05)
        paragraphs = f"{train}\n{valid}".split("\n")
        self.assertLen(set(paragraphs), len(paragraphs))
        self.assertNotIn(">>>", train)
        with mock.patch.object(demo, "_documents", side_effect=AssertionError):
            demo.demo_corpus()

    def test_a_deleted_file_comes_back_the_same(self):
        self.enter_context(mock.patch.dict(os.environ, MLM_CACHE=self.create_tempdir().full_path))
        roots = [Path(os.__file__).with_name("asyncio")]
        self.enter_context(mock.patch.object(demo, "_installed", return_value=(roots, [])))
        train, _ = demo.demo_corpus()
        before = train.read_bytes()
        train.unlink()
        self.assertEqual(demo.demo_corpus()[0].read_bytes(), before)


if __name__ == "__main__":
    absltest.main()
