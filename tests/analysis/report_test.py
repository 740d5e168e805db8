import dataclasses
import html
import json
import os
import re
import shutil
import subprocess
from unittest import mock

from absl.testing import absltest, parameterized

import mlm
from mlm.analysis.report import examples, health, page
from mlm.analysis.runs import Run
from mlm.hub.load import load_model
from tests import recipes, toy_run
from tests.marks import slow

MARKUP = "</style></title><script>document.title='run'</script><img src=x>\"&amp;{{7*7}}"
IN_THE_BROWSER = """
const page = document.querySelector("iframe").contentDocument;
const all = (selector) => [...page.querySelectorAll(selector)];
const visible = (selector) => all(selector).filter((each) => each.getBoundingClientRect().width > 0);
const found = {axes: {}};
for (const choice of all("input[type=radio]")) {
  choice.click();
  const chart = visible("svg")[0], box = chart.getBoundingClientRect();
  const dots = [...chart.querySelectorAll("circle")].map((dot) => dot.getBoundingClientRect());
  const inside = (r) => r.left > box.left && r.right < box.right && r.top > box.top && r.bottom < box.bottom;
  found.axes[chart.getAttribute("aria-label")] = dots.filter(inside).length;
}
found.lines = visible(".measured polyline").length;
all("input[type=checkbox]")[0].click();
found.linesOfOneRun = visible(".measured polyline").length;
found.intruders = all("script, img, link, iframe, [src], [href]").length;
found.requests = page.defaultView.performance.getEntriesByType("resource").length;
found.example = all(".example").at(-1).textContent;
found.names = all(".choices")[1].textContent;
found.colours = [".masked", ".random", ".kept"].map((s) => getComputedStyle(all(s)[0]).backgroundColor);
document.body.textContent = JSON.stringify(found);
"""


def words_of(*arguments):
    """What the command's page says, without its markup."""
    result = toy_run.command("report", *arguments, f"--out={(out := toy_run.scratch() / 'page.html')}")
    assert result.status == 0, result.err
    return html.unescape(" ".join(re.sub(r"<[^>]*>", " ", out.read_text(encoding="utf-8")).split()))


def edited(workdir, lines=None, **settings):
    if lines is not None:
        (workdir / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    config = mlm.Config(json.loads((workdir / "config.json").read_text()))
    config.update_from_flattened_dict(settings)
    (workdir / "config.json").write_text(config.to_json())
    return workdir


def fine_tuned(workdir, **heads):
    record = json.loads((file := workdir / "run.json").read_text())
    file.write_text(json.dumps(record | {"unit": "examples", "heads": heads}))
    return workdir


def examples_of(workdir):
    data = page.data_of(run := Run(workdir), page.objective_of(run), remote=False)
    return list(examples.examples(data, load_model(str(workdir))))


def untrained_examples(recipe):
    setup = recipes.setup(recipe)
    loaded = dataclasses.replace(setup.start, heads=setup.heads, weights=setup.first_weights())
    return list(examples.examples(setup.data, loaded))


class PageTest(parameterized.TestCase):
    def test_an_unfinished_run_is_shown_as_far_as_it_has_come(self):
        workdir = toy_run.copy(up_to=toy_run.SAVE_EVERY)
        lines = toy_run.metrics(workdir)[:11]
        words = words_of(edited(workdir, lines))
        self.assertIn("11 of 24, unfinished", words)
        self.assertIn(f"{lines[7]['valid_loss']:.3f} {lines[7]['baseline_loss']:.3f} Health", words)
        self.assertIn("run 340 2,380 7 / 7 / 7", words)
        self.assertRegex(words, "run, at step 8 .*[✓✗]")

    def test_a_run_that_has_only_begun_has_examples_but_no_guesses(self):
        words = words_of(edited(toy_run.copy(up_to=0), []))
        self.assertRegex(words, r"No step has been logged yet.*no checkpoint yet[^✓✗]* on \w+ ")

    @parameterized.parameters(
        ({"data.valid": "/no/such.txt"}, "could not be read"),
        ({"data.valid": __file__}, "has changed since the run began"),
        ({"data.valid": "tfds:ours"}, "add --text to fetch it"),
        ({"objective": "no.such.module:Objective"}, "does not run its code"),
    )
    def test_only_the_text_and_code_that_are_surely_the_runs_are_used(self, settings, reason):
        with mock.patch("mlm.text.corpus.find_shards", side_effect=AssertionError):
            words = words_of(edited(toy_run.copy(), **settings))
        self.assertIn(reason, words)
        self.assertIn("run 340 2,380 7.0", words)

    def test_only_a_report_is_overwritten(self):
        out = toy_run.scratch() / "index.html"
        arguments = "report", toy_run.unbroken()[0], f"--out={out}", "--no-text"
        self.assertEqual([toy_run.command(*arguments).status for _ in range(2)], [0, 0])
        out.write_text(mine := "<!doctype html><title>My thesis</title>")
        result = toy_run.command(*arguments)
        self.assertEqual((result.status, out.read_text()), (2, mine))
        self.assertIn("index.html exists and is no report", result.err)

    def test_the_text_can_be_left_out(self):
        words = words_of(toy_run.unbroken()[0], "--no-text")
        self.assertIn("Held-out loss", words)
        self.assertNotRegex(words, "|".join(toy_run.SOUNDS.values()))

    def test_runs_whose_losses_do_not_compare_are_pointed_out(self):
        other = edited(toy_run.copy(up_to=0), **{"masking.rate": 0.4})
        words = words_of(toy_run.unbroken()[0], other, "--no-text")
        self.assertIn("differ in: masking. ", words)
        self.assertRegex(words, "Settings that differ .* masking.rate 0.15 0.4 The latest")

    @parameterized.parameters(("classify", "classify", ""), ("no.such:Task", "mine", "no.such:Task"))
    def test_a_fine_tuning_run_shows_its_score_and_its_own_heads_labels(self, objective, head, task):
        lines = [{"step": 0, "valid_score": 0.9}, {"step": 8, "valid_score": 0.6}]
        own, carried = (
            {"outputs": 3, "labels": list("abc"), "task": task},
            {"outputs": 2, "labels": list("ab")},
        )
        workdir = fine_tuned(
            edited(toy_run.copy(), lines, objective=objective), **{head: own, "tag": carried}
        )
        self.assertRegex(
            words_of(workdir), "0.900 before training.*Held-out score.*Examples .* 7.0 3 .*masks nothing"
        )

    def test_a_student_of_layers_is_not_shown_masks_that_it_never_saw(self):
        settings = {"teacher": "some/model", "distil.soft": 0.0, "distil.hard": 0.0}
        words = words_of(edited(toy_run.copy(), **settings))
        self.assertRegex(words, "layers, from a teacher.*7 / 7 / 7.*Nothing was masked")
        self.assertNotRegex(words, "[✓✗]")

    def test_a_students_losses_count_as_its_objective_and_a_setting_that_a_run_predates_does_not(self):
        usual, file = Run(toy_run.unbroken()[0]), (older := toy_run.copy(up_to=0)) / "config.json"
        settings = json.loads(file.read_text())
        del settings["teacher"], settings["distil"]
        file.write_text(json.dumps(settings))
        self.assertEmpty(health.unlike([usual, Run(older)]))
        other = edited(toy_run.copy(up_to=0), **{"distil.soft": 5.0})
        self.assertEqual(health.unlike([usual, Run(other)]), ["objective"])

    def test_only_a_page_is_written(self):
        workdir = toy_run.copy(up_to=0)
        with self.assertRaisesRegex(mlm.UserError, "ends in .html"):
            mlm.report(workdir, workdir / "config.json")
        self.assertEqual(mlm.report(workdir, text=False), workdir / "report.html")


class HealthTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("sound", lambda _: {}, None),
        ("skips", lambda step: {"skipped_steps": step // 8}, "3 of 24 steps"),
        ("divergence", lambda step: {"loss": 2.0 if step < 18 else 6.0}, "risen from 2 to 6"),
        ("slowing", lambda step: {"tokens_per_s": 900 if step < 12 else 300}, "slowed from 900 to 300"),
        ("overfitting", lambda step: {"valid_loss": 1.0 if step == 9 else 2.0}, "lowest at step 9"),
        ("no_gain", lambda _: {"valid_loss": 2.95}, "guessing by word frequency"),
        ("epochs", lambda _: {"seconds": 11}, "read its text 100 times"),
    )
    def test_each_sign_gives_its_own_warning(self, change, expected):
        usual = {"loss": 2.0, "valid_loss": 2.0, "baseline_loss": 3.0, "tokens_per_s": 900, "seconds": 1}
        lines = [usual | {"step": step} | change(step) for step in range(1, toy_run.STEPS + 1)]
        found = health.warnings(Run(edited(toy_run.copy(up_to=0), lines)), None, None)
        self.assertLen(found, int(bool(expected)))
        if expected:
            self.assertIn(expected, found[0])

    def warnings(self, lines, **settings):
        return " ".join(health.warnings(Run(edited(toy_run.copy(up_to=0), lines, **settings)), None, None))

    def test_a_students_turn_to_another_loss_is_no_divergence(self):
        layers, outputs = {"loss": 1.0, "hidden_loss": 1.0}, {"loss": 3.0, "prediction_loss": 3.0}
        self.assertEmpty(self.warnings([{"step": n} | (layers if n < 19 else outputs) for n in range(1, 25)]))

    def test_a_students_score_is_not_judged_before_its_head_is_trained(self):
        settings = {"objective": "classify", "teacher": "some/model", "distil.final_share": 0.25}
        lines = [{"step": step, "valid_score": score} for step, score in {0: 0.5, 8: 0.4, 24: 0.45}.items()]
        self.assertEmpty(self.warnings(lines[:2], **settings))
        self.assertIn("0.500 before training", self.warnings(lines, **settings))

    def test_a_score_can_fall_from_its_first_measurement(self):
        lines = [{"step": 8, "valid_score": 0.9}, {"step": 16, "valid_score": 0.6}]
        self.assertIn("fallen from 0.900 at step 8", self.warnings(lines, objective="classify"))

    def test_a_student_is_set_against_the_baseline_of_its_masked_loss(self):
        line = {"step": 24, "valid_loss": 9.0, "valid_masked_loss": 2.95, "baseline_masked_loss": 3.0}
        self.assertIn("masked loss, 2.950, is not clearly", self.warnings([line], teacher="some/model"))


class ExamplesTest(absltest.TestCase):
    def test_each_guess_stands_over_the_token_that_it_is_for(self):
        with mock.patch.object(examples, "ROWS", 20):
            found = examples_of(toy_run.learnt()[0])
        pieces = [piece for example in found for piece in example.pieces]
        self.assertTrue(all(bool(piece.guess) == (piece.fate not in ("", "frame")) for piece in pieces))
        guessed = [piece for piece in pieces if piece.guess]
        self.assertTrue(all(piece.right == (piece.guess == piece.text.strip()) for piece in guessed))
        self.assertGreater(sum(piece.right for piece in guessed), 0.6 * len(guessed))

    @slow
    def test_a_decoders_guesses_are_matched_to_the_tokens_that_were_cut(self):
        real = examples._guesses

        def knowing(objective, model, batch):
            guesses = real(objective, model, batch)
            return guesses | {"guesses": batch["targets"].reshape(guesses["guesses"].shape)}

        with mock.patch.object(examples, "_guesses", knowing):
            pieces = [piece for example in untrained_examples("t5") for piece in example.pieces]
        self.assertEqual({(piece.fate, piece.right) for piece in pieces if piece.guess}, {("cut", True)})

    @slow
    def test_a_detector_is_shown_what_its_generator_sampled(self):
        generator, detector = untrained_examples("electra")[:2]
        both = zip(generator.pieces, detector.pieces, strict=True)
        fates = {before.fate for before, after in both if after.fate == "replaced"}
        self.assertNotEmpty(fates)
        self.assertContainsSubset(fates, {"masked", "kept"})


@slow
class BrowserTest(absltest.TestCase):
    def test_the_page_works_with_nothing_else_and_text_stays_text(self):
        if not (chromium := shutil.which("chromium")):
            self.skipTest("needs chromium on PATH")
        folder = toy_run.scratch()
        for name in ("plain", "<img src=x>&amp;"):
            edited(shutil.copytree(toy_run.unbroken()[0], folder / name), name=MARKUP)
        pieces = [examples.Piece(MARKUP), examples.Piece(MARKUP, "random", MARKUP, MARKUP)]
        with mock.patch.object(page, "examples", lambda *_: [examples.Example(MARKUP, pieces)]):
            source = mlm.report(folder).read_text(encoding="utf-8")
        (frame := folder / "frame.html").write_text(
            f'<meta charset="utf-8"><script>onload = () => {{{IN_THE_BROWSER}}}</script>'
            f'<iframe width="1200" height="900" srcdoc="{html.escape(source)}"></iframe>',
            encoding="utf-8",
        )
        flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
        flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
        flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        command = [chromium, *flags, f"--user-data-dir={folder / '.profile'}", frame.as_uri()]
        shown = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
        found = json.loads(html.unescape(re.search("<body>(.*)</body>", shown, re.DOTALL)[1]))

        axes = ("Steps", "Tokens", "FLOPs", "Minutes")
        self.assertEqual(found["axes"], {f"Held-out loss against {axis}": 6 for axis in axes})
        self.assertEqual((found["lines"], found["linesOfOneRun"]), (4, 2))
        self.assertEqual((found["intruders"], found["requests"]), (0, 0))
        self.assertEqual(found["example"], f"{MARKUP}{MARKUP} → {MARKUP}✗ {MARKUP}")
        self.assertIn("<img src=x>&amp;", found["names"])
        self.assertLen(set(found["colours"]), 3)


if __name__ == "__main__":
    absltest.main()
