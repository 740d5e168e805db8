import functools
import random

import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.tasks.embed_adapt import data
from tests import task_models, toy_run
from tests.marks import slow


def document(seed, sentences=4):
    """Each has a few letters of its own, so its sentences can be told from those of the others."""
    letters = (rng := random.Random(seed)).sample(task_models.CHARACTERS, 4)
    return " ".join(" ".join(rng.choices(letters, k=14)) + "." for _ in range(sentences))


@functools.cache
def corpus():
    (file := toy_run.scratch() / "corpus.txt").write_text("".join(f"{document(n)}\n" for n in range(60)))
    return file


def adapt(workdir, *flags):
    start = f"--config.init={task_models.saved('bare')[0]}", f"--config.data.train={corpus()}"
    return toy_run.command("--config=embed_adapt", *start, f"--workdir={workdir}", *flags)


class DataTest(parameterized.TestCase):
    @parameterized.parameters(document(0, 200), "word " * 900, "東京へ行く。" * 700, "Dr. No. Yes. " * 50)
    def test_sections_hold_all_of_a_long_text_and_are_of_bounded_size(self, text):
        sections = list(data.sections_of(text))
        self.assertEqual("".join("".join(each) for each in sections).replace(" ", ""), text.replace(" ", ""))
        self.assertLess(max(len("".join(each)) for each in sections), data.SECTION_CHARACTERS + 250)

    def test_no_held_out_query_is_left_in_any_section(self):
        sections = [section for n in range(50) for section in data.sections_of(document(n))]
        kept, valid = data.hold_out([*sections, *(each[::-1] for each in sections)])
        left = {sentence for each in kept for sentence in each}
        self.assertGreater(len(valid.queries), 50)
        self.assertNoCommonElements([query.text for query in valid.queries], left)

    def test_documents_of_two_sentences_give_up_a_quarter(self):
        kept, valid = data.hold_out([each for n in range(200) for each in data.sections_of(document(n, 2))])
        self.assertEqual((len(valid.queries), sum(len(each) == 2 for each in kept)), (50, 150))

    def test_each_section_is_in_one_group_with_those_of_its_topic(self):
        sections = [(f"topic{n % 5} item{n}", "more words") for n in range(20)]
        groups = list(data.neighbourhoods(sections, np.random.default_rng(0)))
        self.assertCountEqual([each for group in groups for each in group], sections)
        self.assertEqual([len({each[0].split()[0] for each in group}) for group in groups], [1] * 5)


class TrainingTest(absltest.TestCase):
    @slow
    def test_a_model_that_is_no_retriever_becomes_one(self):
        result = adapt(
            workdir := toy_run.scratch(), "--config.train.learning_rate=0.01", "--config.train.steps=60"
        )
        self.assertEqual(result.status, 0, result.err)
        before, after = toy_run.metrics(workdir)[0], mlm.load(workdir).metrics
        self.assertGreater(after["valid_ndcg_at_10"], before["valid_ndcg_at_10"] + 0.2)

    @slow
    def test_the_start_is_kept_unless_it_is_beaten(self):
        flags = "--config.train.learning_rate=1e-6", "--config.train.steps=6", "--config.checkpoint.keep=1"
        for result in [adapt(workdir := toy_run.scratch(), *flags), adapt(workdir, *flags)]:
            self.assertIn("did not clearly beat its start", result.err)
        start = task_models.loaded("bare")
        np.testing.assert_array_equal(mlm.load(workdir).embed(["a b"]), start.embed(["a b"]))

    def test_too_few_documents_are_refused(self):
        (file := toy_run.scratch() / "lines.txt").write_text("a short line\n" * 99)
        result = adapt(toy_run.scratch(), f"--config.data.train={file}")
        self.assertRegex(result.err, "has only 0 different passages.*documents=file")


if __name__ == "__main__":
    absltest.main()
