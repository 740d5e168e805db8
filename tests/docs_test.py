import contextlib
import importlib
import io
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from absl.testing import absltest

import mlm
from mlm import cli
from mlm.cli.arguments import Parser
from mlm.config.defaults import flatten
from mlm.text.readers.records import read_records
from tests import toy_run
from tests.marks import needs_hub_model, needs_module, slow

ROOT = toy_run.ROOT
CUT = ("--config.train.steps=2", "--config.data.valid_tokens=1000")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "data/README.md", *ROOT.glob("docs/**/*.md")]
SOURCES = [
    file for top in ("mlm", "configs", "benchmarks", "examples") for file in ROOT.glob(f"{top}/**/*.py")
]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def matches(pattern, files):
    return [(file, each) for file in files for each in re.findall(pattern, file.read_text(encoding="utf-8"))]


def prose(file):
    return re.sub(r"(?s)```.*?```", "", file.read_text(encoding="utf-8"))


def anchors(file):
    headings = re.findall(r"(?m)^#+ (.*)", prose(file))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


class ReferenceTest(absltest.TestCase):
    def test_the_settings_are_those_of_the_default_config(self):
        first_cells = re.findall(r"(?m)^\| (.*?) \|", page("reference/settings.md").partition("## Run")[2])
        self.assertSameElements(re.findall(r"`(.*?)`", " ".join(first_cells)), flatten(mlm.default_config()))

    def test_every_flag_is_listed_as_shared_or_under_its_verb(self):
        sections = dict(re.findall(r"(?ms)^## (.*?)$(.*?)(?=^## |\Z)", page("reference/commands.md")))
        sections["eval"] += sections["predict"]  # One table has the flags of both.
        for verb in cli.VERBS:
            importlib.import_module(f"mlm.cli.{verb}").add_arguments(parser := Parser(add_help=False))
            listed = set(re.findall(r"--[\w-]+", sections["Shared flags"] + sections[verb]))
            flags = [action.option_strings for action in parser._actions if action.option_strings]
            self.assertEmpty([spellings for spellings in flags if listed.isdisjoint(spellings)], verb)

    def test_every_public_name_is_listed(self):
        self.assertContainsSubset(mlm.__all__, re.findall(r"\bmlm\.(\w+)", page("reference/python.md")))


class LinksTest(absltest.TestCase):
    def test_every_page_that_the_code_names_exists(self):
        named = matches(r"\bdocs/[\w/-]+\.md", SOURCES)
        self.assertNotEmpty(named)
        self.assertEmpty([(file, path) for file, path in named if not (ROOT / path).exists()])

    def test_every_source_file_that_a_page_names_exists(self):
        named = matches(r"(?<![\w/])(?:mlm|configs|benchmarks|examples|tests)/[\w/]+\.py", PAGES)
        self.assertNotEmpty(named)
        self.assertEmpty([(file, path) for file, path in named if not (ROOT / path).exists()])

    def test_links_work_in_a_repository_browser(self):
        for file in PAGES:
            for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(file)):
                target = file.parent / path if path else file
                self.assertTrue(target.exists(), f"{file} links to {path}")
                if anchor:
                    self.assertIn(anchor, anchors(target), f"{file} links to {path}")

    @slow
    def test_the_site_builds_strictly_and_loads_nothing_from_another_host(self):
        needs_module("mkdocs")
        site = toy_run.scratch()
        command = [sys.executable, "-m", "mkdocs", "build", "--strict", f"--site-dir={site}"]
        built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        self.assertEqual(built.returncode, 0, built.stderr)
        self.assertIn('id="mlm.masking.choose_tokens"', (site / "reference/python.html").read_text("utf-8"))
        self.assertEmpty(matches(r'<(?:script|link|img)\b[^>]*"(?:https?:)?//', site.rglob("*.html")))


class TutorialTest(absltest.TestCase):
    def test_its_program_prints_what_the_page_shows(self):
        tutorial = page("tutorials/masked_lm.md")
        ((code, shown),) = re.findall(r"(?s)```python\n(.*?)```\s*```text\n(.*?)```", tutorial)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, {})
        self.assertEqual(printed.getvalue(), shown)

    @slow
    def test_those_on_few_labels_and_search_run_and_give_the_labels_shown(self):
        needs_hub_model("sentence-transformers/all-MiniLM-L6-v2")
        text = (page("tutorials/few_labels.md") + page("tutorials/search.md")).replace("\\\n", "")
        with contextlib.chdir(toy_run.scratch()):
            shutil.copytree(ROOT / "data/tickets", "data/tickets")
            shutil.copytree(ROOT / "docs/how-to", "docs/how-to", ignore=lambda _, names: sorted(names)[4:])
            for command in map(shlex.split, re.findall(r"(?m)^    python main\.py (.*)", text)):
                trains = command[0].startswith("--config")
                result = toy_run.command(*command, *("--config.train.steps=1",) * trains)
                self.assertEqual(result.status, 0, f"{command}: {result.err}")
            written = [each.fields["prediction"] for each in read_records(Path("runs/tickets.xlsx"))]
        shown = re.findall(r"(?m)^\| T\d+ \|.*\| (\w+) \| [\d.]+ \|$", text)
        self.assertEqual(written[:3], shown[:3])

    @slow
    def test_its_commands_run_from_top_to_bottom(self):
        tutorial = page("tutorials/masked_lm.md").replace("\\\n", "")
        commands = [shlex.split(line) for line in re.findall(r"(?m)^    python main\.py (.*)", tutorial)]
        self.assertNotEmpty(commands)
        with contextlib.chdir(toy_run.scratch()):
            shutil.copytree(ROOT / "data/classify", "data/classify")
            for command in commands:
                trains = command[0].startswith("--config")
                result = toy_run.command(*command, *(CUT if trains else ()))
                self.assertEqual(result.status, 0, f"{command}: {result.err}")


if __name__ == "__main__":
    absltest.main()
