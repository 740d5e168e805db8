import json

from absl.testing import absltest, parameterized

from tests import toy_run

# A verb that tells what the flags did, without the seconds that a real one takes to import.
PROBE = """
import json, logging, sys, mlm.cli

def run(arguments):
    logging.getLogger("mlm").info("progress")
    logging.getLogger("jax").info("chatter")
    logging.getLogger("absl").error("traceback")
    print(json.dumps([arguments, sys.modules["jax"].device_count() if "jax" in sys.modules else None]))

mlm.cli.run = run
"""


def finished(*arguments, before=PROBE):
    with toy_run.process(*arguments, before=before) as process:
        out, err = process.communicate()
    return toy_run.Result(process.returncode, out, err)


class GlobalFlagsTest(parameterized.TestCase):
    def test_by_default_only_mlm_speaks_and_texts_stay_texts(self):
        arguments = [
            "predict",
            "-very good",
            "--model",
            "m",
            "--",
            "--verbosity=1",
            "--flagfile=x",
            "--jax_x",
        ]
        result = finished(*arguments)
        self.assertEqual((json.loads(result.out), result.err), ([arguments, None], "progress\n"))

    @parameterized.parameters((-1, []), (0, ["progress", "chatter", "traceback"]))
    def test_verbosity_sets_the_level_of_every_logger(self, level, heard):
        lines = finished("fill", f"--verbosity={level}").err.splitlines()
        self.assertEqual([line.split()[-1] for line in lines], heard)

    def test_a_flag_file_as_windows_saves_it_gives_flags_of_every_kind_in_its_place(self):
        lines = ["# A run.", "--config=bert", "", "--config.data.train=my text", "--jax_num_cpu_devices=3"]
        lines += ["--jax_debug_nans=false", "--nojax_enable_x64"]
        file = self.create_tempfile(content="\r\n".join(lines).encode("utf-8-sig"))
        result = finished("plan", "--flagfile", file.full_path, "--json")
        self.assertEqual(json.loads(result.out), [["plan", lines[1], lines[3], "--json"], 3])

    @parameterized.parameters(
        ("--flagfile=nowhere", "cannot read --flagfile.*nowhere"),
        ("--verbosity=loud", "verbosity.*loud"),
        ("--jax_num_cpu_devices=many", "jax_num_cpu_devices=many"),
        ("--jax_debug_nans=maybe", "jax_debug_nans=maybe"),
        ("--jax_nothing", "there is no flag --jax_nothing"),
    )
    def test_a_mistake_gets_one_line(self, flag, message):
        result = finished("tokenizer", flag, before="")
        self.assertEqual(result.status, 2)
        self.assertRegex(result.err, f"^error: .*{message}.*\n$")


if __name__ == "__main__":
    absltest.main()
