"""What must hold of each shipped config, whatever its objective."""

import json
import shutil

import jax
import numpy as np
from absl.testing import absltest, parameterized

import mlm
from tests import recipes, toy_run
from tests.marks import slow

EACH = parameterized.named_parameters((name, name) for name in recipes.NAMES)
EACH_OBJECTIVE = parameterized.named_parameters((name, name) for name in recipes.OBJECTIVES)


def many_rows(setup):
    """Always as many, so that the corruption is compiled once."""
    rows = setup.data.rows
    return rows.take(np.arange(2_000) % len(rows))


class CorruptionTest(parameterized.TestCase):
    @EACH
    def test_only_text_is_chosen_or_swapped_in(self, name):
        setup = recipes.setup(name)
        tokenizer, rows = setup.start.tokenizer, many_rows(setup)
        # A few tokens of text, and then padding.
        rows["tokens"][1_000:, 1:5] = np.flatnonzero(tokenizer.is_text)[:4]
        rows["tokens"][1_000:, 5], rows["tokens"][1_000:, 6:] = tokenizer.special.end, tokenizer.special.pad
        rows["segments"][1_000:] = np.arange(rows["tokens"].shape[1]) < 6
        batch = recipes.corrupt(setup.objective, rows)
        self.assertTrue(tokenizer.is_text[batch["tokens"][batch["chosen"]]].all())
        self.assertGreater(batch["chosen"][1_000:].sum(), 300)
        if name != "t5":
            changed = batch["inputs"] != batch["tokens"]
            self.assertFalse((changed & ~batch["chosen"]).any())
            swapped = batch["inputs"][changed & (batch["inputs"] != tokenizer.special.mask)]
            self.assertTrue(tokenizer.is_text[swapped].all())

    @parameterized.parameters(
        *((name, None) for name in recipes.NAMES),
        *((name, 0.4) for name in ("mlm_base", "bert", "spanbert", "electra", "t5")),  # Others mask as these.
    )
    def test_rate_and_shares_are_as_set(self, name, rate):
        setup = recipes.new_setup(name, {"masking.rate": rate}) if rate else recipes.setup(name)
        settings, tokenizer = setup.config.masking, setup.start.tokenizer
        batch = recipes.corrupt(setup.objective, many_rows(setup))
        chosen, text = batch["chosen"], tokenizer.is_text[batch["tokens"]].sum(axis=1)
        expected = (
            np.ceil((settings.rate * text).round(4)) if settings.unit == "span" else settings.rate * text
        )
        expected = expected.round() if name == "t5" else expected
        self.assertAlmostEqual(chosen.sum() / expected.sum(), 1, delta=0.02)
        if name == "t5":
            self.assertEqual(tokenizer.is_text[batch["targets"]].sum(), chosen.sum())
            return
        listed = np.zeros(chosen.shape, int)
        np.add.at(listed, (np.arange(len(chosen))[:, None], batch["at"]), batch["counted"])
        np.testing.assert_array_equal(listed, chosen)
        inputs, kept = batch["inputs"][chosen], 1 - settings.mask_share - settings.random_share
        self.assertAlmostEqual((inputs == tokenizer.special.mask).mean(), settings.mask_share, delta=0.02)
        self.assertAlmostEqual((inputs == batch["tokens"][chosen]).mean(), kept, delta=0.02)

    @EACH
    def test_masks_differ_by_step_row_and_seed_and_by_nothing_else(self, name):
        setup = recipes.setup(name)
        rows = setup.data.rows.take([1] * 2_000)

        def chosen(**draw):
            return recipes.corrupt(setup.objective, rows, **draw)["chosen"]

        np.testing.assert_array_equal(chosen(), chosen())
        for other in (chosen(step=1), chosen(seed=1), np.roll(chosen(), 1, axis=0)):
            self.assertGreater((chosen() != other).any(axis=1).mean(), 0.9)


@slow
class TrainingTest(parameterized.TestCase):
    @parameterized.parameters("bert", "spanbert", "deberta_v3", "t5", "modernbert")
    def test_micro_batches_give_the_update_of_the_whole_and_an_empty_one_adds_nothing(self, name):
        changes = {"optimizer.kind": "optax:sgd"}  # Adam's first update is only a gradient's sign.
        split, whole = (recipes.new_setup(name, changes | {"train.micro_batch": rows}) for rows in (2, 8))
        # Micro-batches take every fourth row: the first has none with text, and the second has one.
        rows = whole.data.rows.take([-1, 1, 2, 3, -1, -1, 4, 5])
        self.assertFalse(any(array.weak_type for array in whole.first_weights().values()))
        before = jax.device_get(whole.first_weights())
        results = []
        for setup in (split, whole):
            step = setup.step()
            results.append(jax.device_get(step(step.start(before), rows, 0, 1.0)))
        (state, outcome), (expected_state, expected) = results
        self.assertTrue(outcome.applied)
        for term, sums in expected.terms.items():
            np.testing.assert_allclose(outcome.terms[term], sums, rtol=1e-4, err_msg=term)
        for weight, array in expected_state.weights.items():
            np.testing.assert_allclose(state.weights[weight], array, atol=2e-5, err_msg=weight)
        unmoved = [
            n for n, array in before.items() if "key.bias" not in n and (array == state.weights[n]).all()
        ]
        self.assertEmpty(unmoved)

        state, outcome = jax.device_get(step(step.start(before), whole.data.rows.take([-1] * 8), 0, 1.0))
        self.assertEqual((outcome.applied, outcome.gradient_norm), (True, 0))
        self.assertNotIn("loss", whole.objective.means(outcome.terms))
        np.testing.assert_equal(state.weights, before)

    @EACH_OBJECTIVE
    def test_resuming_in_the_second_epoch_gives_the_same_bits_and_figures(self, name):
        unbroken, _ = recipes.trained(name)
        workdir = shutil.copytree(unbroken, toy_run.scratch() / "run")
        shutil.rmtree(workdir / "checkpoints" / str(recipes.STEPS))
        result = toy_run.command(*recipes.flags(name), f"--workdir={workdir}")
        self.assertIn(f"after step {recipes.SAVE_EVERY}", result.err)
        self.assertEqual(toy_run.weight_bytes(workdir), toy_run.weight_bytes(unbroken))
        timings = dict.fromkeys(["seconds", "tokens_per_s", "flops_per_s"])
        last, expected = (toy_run.metrics(run)[-1] | timings for run in (workdir, unbroken))
        self.assertEqual(last, expected)

    @parameterized.named_parameters(
        ("bert", "bert", ["masked_loss", "next_sentence_loss"], ["next_sentence_accuracy"]),
        ("spanbert", "spanbert", ["masked_loss", "span_boundary_loss"], []),
        (
            "electra",
            "electra",
            ["generator_loss", "detection_loss", "detection_accuracy"],
            ["generator_accuracy", "replaced_share", "detection_recall"],
        ),
        ("t5", "t5", ["target_loss"], ["z_loss"]),
        ("multilingual", "multilingual", ["loss/large", "loss/small"], []),
    )
    def test_each_term_is_logged_beside_its_baseline(self, name, with_baselines, others):
        workdir, result = recipes.trained(name)
        line = toy_run.metrics(workdir)[-1]
        self.assertContainsSubset([f"valid_{term}" for term in ["loss", *with_baselines, *others]], line)
        self.assertContainsSubset([f"baseline_{term}" for term in ["loss", *with_baselines]], line)
        for term in with_baselines:
            self.assertIn(
                f"{term} {line[f'valid_{term}']:.3f} (baseline {line[f'baseline_{term}']:.3f})", result.err
            )


@slow
class CommandsTest(parameterized.TestCase):
    @parameterized.parameters(
        ("bert", "The second text"), ("t5", "targets: <extra_id_0>"), ("electra", "sampled: [CLS]")
    )
    def test_show_prints_what_is_special_to_a_recipe(self, name, expected):
        self.assertIn(expected, toy_run.command("show", *recipes.flags(name)).out)

    @parameterized.parameters("electra", "deberta_v3", "t5")
    def test_fill_and_eval_work_without_a_masked_lm_head(self, name):
        model = mlm.load(recipes.trained(name)[0])
        blanks = model.fill("Kamo [MASK] ritu [MASK].", top=3)
        self.assertEqual([len(blank) for blank in blanks], [3, 3])
        self.assertRegex(blanks[1][0].text, r"\AKamo \[MASK\] ritu.+\.\Z")
        for blank in blanks:
            self.assertEqual(blank, sorted(blank, key=lambda candidate: -candidate.score))
        metrics = model.evaluate(recipes.corpus())
        self.assertEqual(metrics, model.evaluate(recipes.corpus()))
        self.assertIn("target_loss" if name == "t5" else "detection_loss", metrics)

    def test_predict_judges_every_token_of_every_text_in_order(self):
        workdir, lines = recipes.trained("electra")[0], ["Kamo.", "", "Kamo.", "Zenpa lo kamo. " * 20 + "Tu."]
        data = self.create_tempfile("texts.txt", "\n".join(lines)).full_path
        result = toy_run.command("predict", f"--model={workdir}", f"--data={data}", "--json")
        for line, detection in zip(lines, map(json.loads, result.out.splitlines()), strict=True):
            self.assertEqual("".join(token["token"] for token in detection["tokens"]), line.replace(" ", ""))
            self.assertTrue(all(token["replaced"] == (token["score"] > 0.5) for token in detection["tokens"]))
        refusal = toy_run.command("predict", f"--model={recipes.trained('bert')[0]}", "Kamo.")
        self.assertEqual(refusal.status, 2)
        self.assertIn("not been fine-tuned for a task (its heads: masked_lm, next_sentence)", refusal.err)


if __name__ == "__main__":
    absltest.main()
