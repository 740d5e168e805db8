from absl.testing import absltest, parameterized

from mlm.config import default_config, flatten, override, resolve
from mlm.errors import UserError


def refusal(typed):
    config = default_config("tiny")
    override(config, typed)
    try:
        resolve(config)
    except UserError as error:
        return str(error)
    return "accepted"


def keys_of(*kinds):
    config = default_config()
    holders = {key: key.rpartition(".") for key in flatten(config)}
    return [k for k, (above, _, leaf) in holders.items() if config.get(above, config).get_type(leaf) in kinds]


class ChecksTest(parameterized.TestCase):
    def test_no_number_may_be_negative_or_not_finite(self):
        cases = [(key, "-1") for key in keys_of(int, float)]
        cases += [(key, text) for key in keys_of(float) for text in ("nan", "inf")]
        self.assertGreater(len(cases), 50)
        self.assertEmpty([(key, text) for key, text in cases if key not in refusal({key: text})])

    @parameterized.parameters(
        ({"masking.rate": "0"},),
        ({"masking.rate": "1.5"},),
        ({"masking.mask_share": "0.8", "masking.random_share": "0.3"},),
        ({"train.steps": "5", "train.tokens": "5"},),
        ({"train.learning_rate": "0"},),
        ({"train.warmup": "1000"},),
        ({"data.length": "2"},),
        ({"data.valid": "valid.txt"},),
        ({"seed": str(2**31)},),
        ({"checkpoint.keep": "0"},),
        ({"compute.precision": "float8"},),
        ({"optimizer.kind": "lion"},),
        ({"tokenizer.kind": "words"},),
        ({"model.width": "100", "model.heads": "3"},),
        ({"model.dropout": "1"},),
        ({"init": "model", "tokenizer.path": "other"},),
    )
    def test_an_impossible_setting_is_named(self, typed):
        for key in typed:
            self.assertIn(key, refusal(typed))

    def test_the_ends_of_a_range_are_allowed(self):
        ends = {"masking.rate": "1", "masking.mask_share": "0.9", "train.warmup": "0", "optimizer.clip": "0"}
        self.assertEqual(refusal(ends), "accepted")


if __name__ == "__main__":
    absltest.main()
