import json

from absl.testing import absltest, parameterized

from mlm.files import write_json
from tests import recipes, toy_run
from tests.marks import slow


def plan(*flags):
    result = toy_run.command("plan", *flags, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


class PlanTest(parameterized.TestCase):
    @slow
    def test_without_text_it_plans_the_real_size_on_a_pod(self):
        flags = "--config=mlm_base:large", "--config.compute.scan", "--device=v5e", "--devices=256"
        found = plan(*flags, "--utilisation=0.5")
        self.assertBetween(found["parameters"], 330e6, 350e6)
        self.assertEqual(found["layout"], {"data": 64, "shards": 4, "tensor": 1})
        self.assertEqual(found["compute"].split(",")[:2], ["bfloat16", " splash attention"])
        self.assertTrue(found["fits"])
        self.assertAlmostEqual(found["memory"]["weights"] / found["parameters"], 4 / 4, delta=0.01)
        self.assertAlmostEqual(found["flops"] / (6 * found["parameters"] * 1e11), 1, delta=0.1)
        # Five iterations on each of 24 layers' matrices and the head's, for each of 64 copies of them.
        muon = 5 * (97 * 6 * 1_024 + 72 * (4 * 2_752 + 2 * 1_024)) * 1_024**2 * 64 * found["steps"]
        self.assertAlmostEqual(found["seconds"] * 0.5 * 256 * 197e12 / (found["flops"] + muon), 1)

    @parameterized.parameters(("bert", [], None), ("t5", ["--device=h100"], True))
    def test_it_has_the_weights_of_a_real_run(self, name, device, fits):
        found, setup = plan(*recipes.flags(name), *device), recipes.setup(name)
        self.assertEqual(found["parameters"], setup.model_def.parameters)
        self.assertEqual((found["steps"], found["micro_batch"], found["fits"]), (recipes.STEPS, 4, fits))

    def test_of_init_only_the_config_is_read(self):
        shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
        write_json(
            (model := toy_run.scratch()) / "config.json", {"model_type": "bert", "vocab_size": 99} | shape
        )
        result = toy_run.command("plan", "--config=mlm_base", f"--config.init={model}", "--device=t4")
        self.assertIn("1 x 32 model", result.out)
        self.assertIn("float16", result.out)
        self.assertIn("for each billion tokens", result.out)

    def test_what_does_not_fit_gets_advice(self):
        settings = "--config.train.batch=65536", "--config.train.micro_batch=65536"
        result = toy_run.command("plan", "--config=mlm_base:tiny", *settings, "--device=l4")
        self.assertRegex(result.out, r"(?s)does not fit.*micro_batch=32768")

    def test_minutes_become_steps(self):
        found = plan("--config=mlm_base:tiny", "--config.train.minutes=10", "--device=h100")
        self.assertAlmostEqual(found["seconds"], 600, delta=1)

    def test_a_task_is_planned_on_its_examples(self):
        found = plan("--config=classify:tiny", "--config.train.epochs=2", "--device=l4")
        twice = plan("--config=classify:tiny", "--config.train.epochs=4", "--device=l4")
        self.assertEqual(twice["steps"], 2 * found["steps"])
        self.assertLess(found["tokens_per_step"], 32 * 512)

    @parameterized.parameters(
        ("--device=a100", "a100-40gb or"),
        ("--devices=0", "between 1 and"),
        ("--devices=999", "name a kind with --device"),
        ("--utilisation=40", "write 40% as 0.4"),
        ("--utilisation=nan", "write 40% as 0.4"),
        ("--device=h100 --devices=7", "does not divide among 7"),
        ("--config.init=./nowhere", "no directory"),
    )
    def test_mistakes_are_named(self, flags, message):
        result = toy_run.command("plan", "--config=mlm_base:tiny", *flags.split())
        self.assertEqual(result.status, 2)
        self.assertIn(message, result.err)


if __name__ == "__main__":
    absltest.main()
