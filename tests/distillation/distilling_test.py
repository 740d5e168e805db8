import dataclasses
import functools
import json
import os
import random
import shutil

import jax
import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.config import flatten
from mlm.distillation.student import student_shape
from mlm.errors import UserError
from mlm.hub.exporting import export_hf
from mlm.hub.load import load_model
from mlm.models.compute import Compute
from mlm.models.model import TOKEN_TABLE, ModelDef
from mlm.training.costs.flops import model_flops
from mlm.workdir.migrations import with_earlier_defaults
from tests import teachers, toy_run
from tests.hub.references import VARIANTS, auto_class, torch
from tests.marks import slow


def train(workdir, directory, name="tinybert", kind="classify", changes=None):
    return teachers.command(name, directory, kind, changes, f"--workdir={workdir}")


@functools.cache
def finished():
    result = train(workdir := toy_run.scratch(), teachers.teacher(head="classify", layers=2)[0])
    assert result.status == 0, result.err
    return workdir, result


class StudentTest(parameterized.TestCase):
    def test_it_starts_from_the_teachers_first_and_last_layers_and_its_head(self):
        setup = teachers.setup("distilbert", teachers.teacher()[0])
        theirs = load_model(setup.config.teacher).weights
        for name, weight in setup.first_weights().items():
            np.testing.assert_array_equal(weight, theirs[name.replace("blocks.1", "blocks.3")], name)

    def test_a_narrower_one_keeps_the_likeness_of_words_as_well_as_any_projection(self):
        setup = teachers.setup("tinybert", teachers.teacher()[0])
        theirs, ours = (
            np.asarray(each[TOKEN_TABLE])
            for each in (load_model(setup.config.teacher).weights, setup.first_weights())
        )
        theirs = theirs - theirs.mean(axis=0)
        best = np.square(np.linalg.svd(theirs, compute_uv=False)[: ours.shape[1]]).sum()
        self.assertLess(ours.shape[1], theirs.shape[1])
        self.assertBetween(np.square(ours).sum() / best, 0.85, 1.001)
        self.assertLess(np.linalg.lstsq(theirs, ours)[1].max(), 1e-8)

    @parameterized.parameters(
        ("distilbert", (6, 768, 12)), ("tinybert", (4, 312, 12)), ("tinybert:mini", (4, 264, 12))
    )
    def test_the_papers_shapes_follow_from_bert_base(self, name, wanted):
        base = mlm.config.architecture_of(mlm.config.resolve(mlm.load_config("bert:base")), 30_522)
        shape = student_shape(base, mlm.load_config(name))
        self.assertEqual((shape.layers, shape.width, shape.heads), wanted)

    @parameterized.parameters(*VARIANTS)
    def test_one_as_deep_as_its_teacher_is_the_teacher_and_one_half_as_deep_traces(self, variant):
        directory, _ = teachers.teacher(variant, "encoder" if variant.startswith("t5") else "")
        setup = teachers.setup(
            "tinybert", directory, changes={"distil.width_share": 1, "distil.depth_share": 1}
        )
        for name, weight in setup.start.weights.items():
            np.testing.assert_array_equal(weight, load_model(setup.config.teacher).weights[name])
        setup = teachers.setup("tinybert", directory, changes={"distil.depth_share": 0.5})
        rows, alone = setup.data.batches[0], ModelDef.of(setup.start.architecture, setup.heads)
        self.assertGreater(model_flops(setup.objective, alone, rows), 0)

    def test_local_layers_come_from_local_ones_and_global_from_global(self):
        setup = teachers.setup(
            "tinybert",
            teachers.teacher("modernbert", "", 9)[0],
            changes={"distil.width_share": 1, "model.layers": 4},
        )
        for own, source in enumerate([0, 2, 5, 6]):  # Evenly spaced, they would be 0, 3, 5 and 8.
            ours, theirs = (f"encoder.blocks.{n}.ffn.up.kernel" for n in (own, source))
            np.testing.assert_array_equal(
                setup.start.weights[ours], load_model(setup.config.teacher).weights[theirs]
            )

    def test_swaps_are_pieces_of_the_same_kind_that_lie_nearest(self):
        setup = teachers.setup(
            "tinybert",
            teachers.teacher(head="classify", layers=2)[0],
            "classify",
            {"distil.swap_candidates": 3},
        )
        neighbours, tokenizer = setup.objective.neighbours, setup.start.tokenizer
        table = np.asarray(load_model(setup.config.teacher).weights[TOKEN_TABLE])[: tokenizer.size]
        table = torch.tensor(table - table.mean(axis=0))
        for token in range(tokenizer.size):
            kind = [n for n in range(5, tokenizer.size) if (n < 31) == (token < 31) and n != token]
            best = torch.cosine_similarity(table[token], table[kind]).topk(3).indices
            self.assertEqual(
                neighbours[token].tolist(), [kind[n] for n in best] if token > 4 else [token] * 3
            )


class TraceTest(parameterized.TestCase):
    @parameterized.parameters("deberta_v2", "modernbert", "t5")
    def test_states_and_scores_are_those_of_transformers_also_when_scanned(self, variant):
        depth = 9 if variant == "modernbert" else 4
        directory, _ = teachers.teacher(variant, head := "encoder" if variant == "t5" else "", depth)
        reference = auto_class(head).from_pretrained(directory, attn_implementation="eager").eval()
        loaded, tokens = mlm.load(directory).loaded, np.arange(5, 25)[None]
        model_def = ModelDef.of(loaded.architecture, {}, Compute(scan=True, remat=True))

        @jax.jit
        def inside(weights):
            trace = model_def.bind(weights).encoder.trace(tokens)
            scores = (trace.scores(layer) for layer in range(depth))
            return trace.states, [jax.nn.softmax(x, where=visible[:, None]) for x, visible in scores]

        with torch.no_grad():
            wanted = reference(torch.tensor(tokens), output_hidden_states=True, output_attentions=True)
        states, attention = inside(loaded.weights)
        np.testing.assert_allclose(states, np.array(wanted.hidden_states), atol=2e-4, rtol=1e-4)
        np.testing.assert_allclose(attention, np.array(wanted.attentions), atol=2e-4)


class RefusalTest(parameterized.TestCase):
    @parameterized.parameters(
        ("distilbert", "masked_lm", {"model.width": 8}, "distil.cosine .* 8 wide and the teacher's 16"),
        ("tinybert", "masked_lm", {"model.heads": 1}, "student has 1 and the teacher 2"),
        ("tinybert", "masked_lm", {"model.layers": 5}, "5 layers needs one of the teacher's 4"),
        ("tinybert", "masked_lm", {"model.width": 9}, "9 wide does not divide among 2 heads"),
        ("tinybert", "masked_lm", {"data.length": 64}, "beyond the model's 48"),
        ("tinybert", "masked_lm", {"distil.hidden": 0, "distil.attention": 0}, "no distil loss"),
        ("distilbert", "", {}, "masked-LM head, and .* has none"),
        ("classify", "masked_lm", {}, "has no classify head"),
        ("electra", "masked_lm", {}, "replaced_tokens cannot learn from a teacher"),
        ("bert", "masked_lm", {}, "next_sentence does not combine"),
        ("distilbert", "masked_lm", {"teacher": None}, "add --config.teacher"),
        ("mlm_base", "masked_lm", {"teacher": None, "distil.soft": 3}, "add --config.teacher"),
    )
    def test_what_cannot_be_matched_is_refused_with_the_reason(self, name, head, changes, reason):
        with self.assertRaisesRegex(UserError, reason):
            teachers.setup(name, teachers.teacher(head=head)[0], changes=changes)

    def test_a_vocabulary_of_the_same_size_in_another_order_is_refused(self):
        directory = teachers.teacher()[0]
        student = shutil.copytree(directory, toy_run.scratch() / "student")
        (student / "vocab.txt").write_text(
            (directory / "vocab.txt").read_text().replace("\na\nb\n", "\nb\na\n")
        )
        with self.assertRaisesRegex(UserError, "id 5 is 'b' to the student and 'a' to the teacher"):
            teachers.setup("distilbert", directory, changes={"init": student})

    def test_pairs_are_refused_beside_single_texts(self):
        (pairs := toy_run.scratch() / "pairs.csv").write_text("sentence1,sentence2\na b,c d\ne f,g h\n")
        changes = {"data.train": pairs, "data.valid": teachers.data("classify")}
        with self.assertRaisesRegex(UserError, "pairs.csv, line 2 has a second text and .* has not"):
            teachers.setup("tinybert", teachers.teacher(head="classify", layers=2)[0], changes=changes)

    def test_bare_texts_do_where_no_loss_needs_labels_and_there_are_some_to_measure_on(self):
        directory, valid = teachers.teacher(head="classify", layers=2)[0], teachers.data("classify")
        for name, changes in {"tinybert": {}, "distilbert": {"data.valid": valid}}.items():
            with self.assertRaisesRegex(UserError, "To learn the task from bare texts"):
                teachers.setup(name, directory, "text", changes)
        setup = teachers.setup("tinybert", directory, "text", {"data.valid": valid})
        self.assertIn(
            "prediction_loss", teachers.metrics(setup, setup.first_weights(), setup.data.batches[0])[1]
        )


class RunTest(absltest.TestCase):
    def test_plan_counts_the_teachers_weights(self):
        directory, reference = teachers.teacher()
        result = teachers.command("distilbert", directory, "text", {}, "plan", "--device=h100", "--json")
        plan = json.loads(result.out)
        self.assertEqual(plan["memory"]["weights"], 4 * (plan["parameters"] + reference.num_parameters()))

    def test_it_ends_with_both_side_by_side_as_eval_measures_them(self):
        directory, reference = teachers.teacher(head="classify", layers=2)
        workdir, result = finished()
        sizes = [sum(map(np.size, mlm.load(each).loaded.weights.values())) for each in (directory, workdir)]
        self.assertEqual(sizes[0], reference.num_parameters())
        self.assertIn(f"{sizes[0] / (sizes[1] - 16 * 8 - 16):.1f} times smaller", result.err)
        self.assertRegex(result.err, r"tokens/s .* times as fast\n +accuracy +\d")
        self.assertEqual(mlm.load(workdir).loaded.heads["classify"].labels, ("zebra", "Äpfel", "10"))

    def test_a_stopped_run_resumes_exactly_but_not_with_another_teacher(self):
        directory, changes = teachers.teacher(head="classify", layers=2)[0], {}
        workdir = shutil.copytree(finished()[0], toy_run.scratch() / "run")
        shutil.rmtree(workdir / "checkpoints" / "8")
        self.assertEqual(train(workdir, directory, changes=changes).status, 0)
        last = [each / "checkpoints" / "8" for each in (workdir, finished()[0])]
        self.assertEqual(*map(toy_run.weight_bytes, last))

        record = json.loads((workdir / "run.json").read_text())
        record["data"]["teacher"]["fingerprint"] = "0"
        (workdir / "run.json").write_text(json.dumps(record))
        self.assertIn("the teacher's weights are not what they were", train(workdir, directory).err)

    def test_a_run_from_when_soft_targets_were_everywhere_keeps_them(self):
        config = mlm.load_config("distilbert")
        now = flatten(config) | {"teacher": "bert", "distil.soft_everywhere": True}
        then = {key: value for key, value in now.items() if key != "loss.duplicates"}
        self.assertFalse(with_earlier_defaults(config, now).distil.soft_everywhere)
        self.assertTrue(with_earlier_defaults(config, then).distil.soft_everywhere)


@slow
class LearningTest(parameterized.TestCase):
    def test_the_general_stage_brings_the_student_near_and_the_task_stage_goes_on_from_it(self):
        general, changes = toy_run.scratch(), {"train.steps": 200, "checkpoint.every": 100}
        changes |= {"train.learning_rate": 0.01, "train.micro_batch": 2}
        result = train(general, teachers.teacher(layers=2)[0], kind="text", changes=changes)
        self.assertRegex(result.err, r"likeness 0.[89]")
        setup = teachers.setup(
            "tinybert", teachers.teacher(head="classify", layers=2)[0], "classify", {"init": general}
        )
        for name, weight in mlm.load(general).loaded.weights.items():
            np.testing.assert_array_equal(setup.first_weights()[name], weight)

    def test_sharding_both_models_changes_nothing(self):
        changes = {"mesh.shards": 2, "mesh.tensor": 2, "compute.remat": True}
        settings = teachers.settings(teachers.teacher(head="classify", layers=2)[0], "classify", changes)
        flags = [
            f"--workdir={(workdir := toy_run.scratch())}",
            *(f"--config.{k}={x}" for k, x in settings.items()),
        ]
        process = toy_run.process("--config=tinybert", *flags, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"})
        self.assertIn("2 shards x 2 tensor", process.communicate()[1])
        losses = ([line["loss"] for line in toy_run.metrics(each)] for each in (workdir, finished()[0]))
        np.testing.assert_allclose(*losses, rtol=1e-4)

    def test_a_student_of_embeddings_gives_the_teachers_vectors_from_bare_text(self):
        teacher, student = toy_run.scratch(), toy_run.scratch()
        changes = {
            "teacher": None,
            "init": teachers.teacher(layers=2)[0],
            "data.valid": teachers.data("embed"),
        }
        self.assertEqual(train(teacher, None, "embed", "embed", changes).status, 0)
        changes = {"data.valid": teachers.data("embed"), "train.steps": 300, "checkpoint.every": None}
        result = train(student, teacher, kind="text", changes=changes | {"train.learning_rate": 0.01})
        self.assertRegex(result.err, r"ndcg_at_10 .* kept")
        unseen = [" ".join(teachers.words(random.Random(seed), 4)) for seed in range(1, 21)]
        ours, theirs = (mlm.load(each).embed(unseen) for each in (student, teacher))
        self.assertGreater((ours * theirs).sum(axis=1).mean(), 0.95)

    @parameterized.parameters("distilbert", "tinybert")
    def test_the_demonstration_trains_its_own_teacher(self, name):
        result = toy_run.command(
            f"--config={name}", "--config.train.steps=4", f"--workdir={toy_run.scratch()}"
        )
        self.assertEqual(result.status, 0, result.err)
        self.assertIn("times smaller", result.err)

    @parameterized.parameters(*VARIANTS)
    def test_students_of_every_family_load_in_transformers(self, variant):
        head = "generate" if variant.startswith("t5") else "classify"
        setup = teachers.setup("tinybert", teachers.teacher(variant, head)[0], head)
        weights = {name: np.full(shape, 0.1, np.float32) for name, shape in setup.model_def.shapes.items()}
        student = dataclasses.replace(setup.start, heads=setup.heads, weights=weights)
        export_hf(student, out := toy_run.scratch() / "student")
        _, report = auto_class(head).from_pretrained(out, output_loading_info=True)
        self.assertEmpty(report["missing_keys"])


if __name__ == "__main__":
    absltest.main()
