import contextlib
import re
import traceback

from absl.testing import absltest, parameterized

from mlm import cli
from mlm.cli.arguments import Parser
from mlm.config import default_config, flatten, load_config, override, resolve
from mlm.config.loading import SHIPPED
from mlm.errors import UserError


class LoadTest(parameterized.TestCase):
    @parameterized.parameters("mlm_base", "mlm_base.py", "configs/mlm_base.py", str(SHIPPED / "mlm_base.py"))
    def test_a_shipped_config_is_found_from_anywhere_with_or_without_a_size(self, name):
        self.enter_context(contextlib.chdir(self.create_tempdir()))
        self.assertEqual((load_config(name).name, load_config(name).size), ("mlm_base", ""))
        self.assertEqual(load_config(f"{name}:mini").size, "mini")

    def test_mlm_base_is_the_classic_objective_at_base_size(self):
        config = load_config("mlm_base")
        config.data.train = "text.txt"
        model, masking = resolve(config).model, config.masking
        self.assertEqual((model.layers, model.width, model.heads), (12, 768, 12))
        self.assertEqual((masking.rate, masking.mask_share, masking.random_share), (0.15, 0.8, 0.1))

    def test_a_local_file_comes_before_a_shipped_one(self):
        directory = self.create_tempdir()
        directory.create_file("mlm_base.py", "import mlm\nget_config = lambda: mlm.default_config('small')")
        with contextlib.chdir(directory):
            self.assertEqual(load_config("mlm_base.py").size, "small")

    def test_a_missing_path_does_not_fall_back_on_a_shipped_namesake(self):
        with self.assertRaisesRegex(UserError, "there is no config mine/mlm_base.py"):
            load_config("mine/mlm_base.py")

    @parameterized.parameters(
        ("x = 1", "must define get_config"),
        ("def get_config(): return {}", "must define get_config"),
        ("import ml_collections\nget_config = ml_collections.ConfigDict", "mlm.default_config"),
        ("import mlm\ndef get_config():\n    mlm.load_config('bret')", "line 3: there is no config bret"),
        ("import mlm\ndef get_config():\n    mlm.default_config().trian.batch = 8", "line 3: .*trian"),
        ("import mlm\ndef get_config():\n    mlm.default_config().seed = 'x'", "line 3: .*seed"),
        ("import mlm\ndef get_config():\n    mlm.default_config().train.bach = 8", "line 3: .*batch"),
    )
    def test_a_faulty_file_is_named(self, source, pattern):
        path = self.create_tempfile("mine.py", source).full_path
        with self.assertRaisesRegex(UserError, f"mine.py.*{pattern}"):
            load_config(path)

    @parameterized.parameters(
        ("def helper():\n    return 1 / 0\nget_config = lambda: helper()", "in helper.*ZeroDivisionError"),
        ("get_config = lambda: {}['rate']", "KeyError"),
        ("open('no-such-file')", "FileNotFoundError"),
        ("def get_config(:", "SyntaxError"),
    )
    def test_a_fault_in_the_files_own_code_keeps_its_traceback(self, source, pattern):
        path = self.create_tempfile("mine.py", source).full_path
        try:
            cli.run(["show", f"--config={path}"])
        except Exception:
            self.assertRegex(traceback.format_exc(), f'(?s)mine.py", line .*{pattern}')
        else:
            self.fail("The command line hid the fault.")

    def test_a_file_that_is_no_python_takes_one_line(self):
        with self.assertRaisesRegex(UserError, "text.txt: invalid syntax"):
            load_config(self.create_tempfile("text.txt", "The cat sat.").full_path)


class OverrideTest(parameterized.TestCase):
    @parameterized.parameters(
        ("train.tokens", "3e10", 30_000_000_000),
        ("train.steps", "1_000", 1_000),
        ("train.minutes", "10", 10.0),
        ("tokenizer.lowercase", "True", True),
        ("checkpoint.keep_best", "no", False),
        ("data.train", "a=b,1.txt", "a=b,1.txt"),
        ("name", "007", "007"),
    )
    def test_text_takes_the_type_of_its_setting(self, key, text, value):
        override(config := default_config(), {key: text})
        self.assertEqual(repr(config[key]), repr(value))

    @parameterized.parameters(
        ("train.steps", "1.5", "a whole number"),
        ("train.steps", "nan", "a whole number"),
        ("train.steps", "1e999999", "a whole number"),
        ("train.steps", "", "a whole number"),
        ("masking.rate", "15%", "a number"),
        ("tokenizer.lowercase", "maybe", "true or false"),
    )
    def test_text_of_another_type_is_refused(self, key, text, wanted):
        with self.assertRaisesRegex(UserError, re.escape(f"{key}={text} must be {wanted}")):
            override(default_config(), {key: text})

    @parameterized.parameters(
        ("train.bach", "train.batch"), ("learning_rate", "train.learning_rate"), ("data.batch", "train.batch")
    )
    def test_a_mistyped_key_gets_the_nearest(self, key, nearest):
        with self.assertRaisesRegex(UserError, f"no setting {key}; .*{nearest}"):
            override(default_config(), {key: "1"})

    def test_a_size_is_not_changed_after_the_config_has_acted_on_it(self):
        override(load_config("mlm_base:tiny"), {"size": "tiny"})
        with self.assertRaisesRegex(UserError, "--config=mlm_base:large"):
            override(load_config("mlm_base"), {"size": "large"})

    def test_a_typed_budget_replaces_that_of_the_config(self):
        config = default_config()
        config.train.steps = 100
        override(config, {"seed": "1"})
        self.assertEqual(config.train.steps, 100)
        override(config, {"train.epochs": "2"})
        self.assertEqual((config.train.steps, config.train.epochs), (None, 2))

    def test_settings_may_stand_anywhere_in_each_of_the_spellings_of_absl(self):
        parser = Parser()
        parser.add_config()
        line = (
            "--config.seed 3 --config.tokenizer.lowercase --config mlm_base --noconfig.checkpoint.keep_best"
        )
        expected = {"seed": 3, "tokenizer.lowercase": True, "checkpoint.keep_best": False}
        self.assertEqual(
            flatten(parser.parse(line.split()).config), flatten(load_config("mlm_base")) | expected
        )


if __name__ == "__main__":
    absltest.main()
