import functools
import random
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.tasks.embed_adapt import data, teacher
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


class TeacherTest(absltest.TestCase):
    def test_vectors_that_know_nothing_come_to_rank_by_shared_words(self):
        rng = np.random.default_rng(0)
        words = np.arange(160).reshape(20, 8)  # Each section has its own.

        tokens = [rng.choice(own, 6, replace=False) for own in words for _ in range(4)]
        texts = [" ".join(f"w{token}" for token in each) for each in tokens]
        sections = [tuple(texts[first : first + 4]) for first in range(0, 80, 4)]
        vectors = 9 + rng.normal(size=(80, 32)).astype(np.float32)
        with mock.patch.object(teacher, "KEYWORD_WEIGHT", 0.5):  # Such short sections have low scores.
            targets = teacher.targets(sections, tokens, vectors, 0, is_retriever=False)
        lengths = np.linalg.norm(targets, axis=1)
        np.testing.assert_allclose(lengths, np.linalg.norm(vectors, axis=1), rtol=1e-5)
        cosines = (targets / lengths[:, None]) @ (targets / lengths[:, None]).T - 2 * np.eye(80)
        np.testing.assert_array_equal(cosines.argmax(axis=1) // 4, np.arange(80) // 4)


class TrainingTest(absltest.TestCase):
    @slow
    def test_a_model_that_is_no_retriever_becomes_one(self):
        result = adapt(
            workdir := toy_run.scratch(), "--config.train.learning_rate=0.01", "--config.train.steps=60"
        )
        self.assertEqual(result.status, 0, result.err)
        before, after = toy_run.metrics(workdir)[0], mlm.load(workdir).metrics
        self.assertGreater(after["valid_ndcg_at_10"], before["valid_ndcg_at_10"] + 0.2)

        # A run that has only its checkpoint makes the same targets again.
        more = adapt(workdir, "--config.train.learning_rate=0.01", "--config.train.steps=70", "--extend")
        self.assertEqual(more.status, 0, more.err)
        losses = {line["step"]: line.get("loss") for line in toy_run.metrics(workdir)}
        self.assertLess(losses[61], 1.5 * losses[60])

    @slow
    def test_the_start_is_kept_unless_it_is_beaten(self):
        flags = "--config.train.learning_rate=1e-6", "--config.train.steps=6", "--config.checkpoint.keep=1"
        for result in [adapt(workdir := toy_run.scratch(), *flags), adapt(workdir, *flags)]:
            self.assertIn("did not clearly beat its start", result.err)
        start = task_models.loaded("bare")
        np.testing.assert_array_equal(mlm.load(workdir).embed(["a b"]), start.embed(["a b"]))

    def test_a_plan_embeds_nothing(self):
        start = f"--config.init={task_models.saved('bare')[0]}", f"--config.data.train={corpus()}"
        result = toy_run.command("plan", "--config=embed_adapt", *start, "--device=h100")
        self.assertEqual(result.status, 0, result.err)

    def test_too_few_documents_are_refused(self):
        (file := toy_run.scratch() / "lines.txt").write_text("a short line\n" * 99)
        result = adapt(toy_run.scratch(), f"--config.data.train={file}")
        self.assertRegex(result.err, "has only 0 different passages.*documents=file")


if __name__ == "__main__":
    absltest.main()
