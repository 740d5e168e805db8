import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

from mlm.models.compute import Compute
from mlm.models.model import ModelDef
from mlm.objectives.terms import row_keys
from mlm.training.costs.flops import model_flops, product_flops
from mlm.training.costs.memory import resized
from tests.marks import slow
from tests.training.planned import planned

SMALL = {"model.layers": 2, "data.length": 32, "tokenizer.size": 1_000, "compute.precision": "float32"}


def counted(setup, rows=2):
    batch = resized(setup.data.phases[0].sample, rows)
    return model_flops(setup.objective, setup.model_def, batch), batch


class FlopsTest(absltest.TestCase):
    def test_the_masked_model_needs_what_the_formula_says(self):
        setup = planned("mlm_base:tiny", SMALL | {"masking.rate": 0.2})
        length, chosen, width, ffn = 32, 6, 128, setup.start.architecture.ffn_width
        of_any_token = 2 * width * width  # Its key and value.
        of_a_query = 2 * width * width + 2 * length * width + 3 * width * ffn
        head = width * width + width * 1_000
        terms = 2 * length * of_any_token + (length + chosen) * of_a_query + chosen * head
        self.assertEqual(counted(setup, rows=5)[0], 5 * 6 * terms)

    def test_loops_and_rematerialisation_change_nothing(self):
        setup = planned("mlm_base:tiny", SMALL | {"model.layers": 5})
        flops, batch = counted(setup)
        looped = ModelDef.of(setup.start.architecture, setup.heads, Compute(scan=True, remat=True))
        self.assertEqual(model_flops(setup.objective, looped, batch), flops)

    def test_a_frozen_body_has_no_backward_pass(self):
        setup = planned("mlm_base:tiny", SMALL)
        whole, _ = counted(setup)
        setup.objective.config.train.freeze_body = True
        head = 2 * 2 * 5 * (128 * 128 + 128 * 1_000)
        self.assertAlmostEqual(counted(setup)[0] / (whole / 3 + 2 * head), 1, delta=0.05)


@slow
class BackwardPassTest(parameterized.TestCase):
    @parameterized.parameters("spanbert", "electra", "deberta", "t5", "modernbert")
    def test_it_agrees_with_the_backward_pass_as_jax_and_xla_count_it(self, recipe):
        setup = planned(f"{recipe}:small", SMALL)
        flops, batch = counted(setup, rows=16)

        def loss(weights, rows):
            corrupted = setup.objective.corrupt_batch(row_keys(0, 0, jnp.arange(16))[0], rows, 0.0)
            terms = setup.objective.terms(setup.model_def.bind(weights), corrupted, None)
            return sum(terms[name].total for name in setup.objective.loss_weights)

        weights = {
            name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in setup.model_def.shapes.items()
        }
        traced = jax.jit(jax.grad(loss)).trace(weights, batch)
        self.assertAlmostEqual(flops / sum(map(product_flops, traced.jaxpr.eqns)), 1, delta=0.01)
        # XLA also counts what is done to each element.
        self.assertBetween(flops / traced.lower().cost_analysis()["flops"], 0.95, 1)


if __name__ == "__main__":
    absltest.main()
