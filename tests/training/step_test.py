import functools

import jax
import numpy as np
import optax
from absl.testing import absltest

from mlm.models.model import TOKEN_TABLE, EmbeddingSubset, ModelDef
from mlm.objectives.terms import row_keys
from mlm.training.step import TrainStep
from mlm.workdir.checkpoints import Checkpoints, restore
from tests import recipes, toy_run
from tests.marks import slow

RATES = 0.1, 0.3, 0.2
AWKWARD = "tests.training.step_test:awkward"


def awkward(schedule):
    """Not linear in the rate, with norms over all weights, and counts and dictionaries in its state."""
    kinds = {
        "matrix": optax.inject_hyperparams(optax.sgd)(schedule, momentum=0.9),
        "other": optax.sgd(lambda count: schedule(count) / (1 + count)),
    }
    return optax.chain(
        optax.add_decayed_weights(0.1),
        optax.partition(
            kinds, lambda tree: {k: "matrix" if x.ndim == 2 else "other" for k, x in tree.items()}
        ),
        optax.clip_by_global_norm(0.1),
    )


def plain_loop(setup, optimizer):
    objective, model_def = setup.objective, ModelDef.of(setup.start.architecture, setup.heads)

    def loss(weights, rows, step):
        corruption_keys, dropout_keys = row_keys(setup.config.seed, step, np.arange(len(rows["tokens"])))
        batch = objective.corrupt_batch(corruption_keys, rows, 0.0)
        terms = objective.terms(model_def.bind(weights), batch, dropout_keys)
        return sum(
            share * terms[name].total / terms[name].n for name, share in objective.loss_weights.items()
        )

    @jax.jit
    def update(weights, state, rows, step):
        updates, state = optimizer.update(jax.grad(loss)(weights, rows, step), state, weights)
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights := setup.first_weights())
    for step in range(len(RATES)):
        # From the host each time: arrays that are placed otherwise than at first would compile it again.
        weights, state = update(*jax.device_get((weights, state)), setup.data.batches[step], step)
    return weights


class StepTest(absltest.TestCase):
    def test_a_step_that_is_not_finite_changes_nothing_and_none_copies_to_the_host(self):
        setup = recipes.new_setup("mlm_base", {"compute.precision": "bfloat16"})
        step, rows = setup.step(), setup.data.rows.take([-1, -1, *range(6)])
        state = step.start(setup.first_weights())
        with jax.transfer_guard("disallow"):
            after, outcome = step(state, rows, 0, 1e-3)
        self.assertTrue(outcome.applied)
        self.assertTrue(all(array.is_deleted() for array in state.weights.values()))

        scale = "encoder.final_norm.scale"
        broken = after._replace(weights=after.weights | {scale: after.weights[scale] * np.inf})
        before = jax.tree.map(np.array, broken)
        state, outcome = step(broken, rows, 1, 1e-3)
        self.assertFalse(outcome.applied)
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(state), before)


class UsersOptimizerTest(absltest.TestCase):
    @slow
    def test_with_scan_microbatches_a_skip_and_a_restore_it_moves_weights_as_a_plain_optax_loop_does(self):
        changes = {"optimizer.kind": AWKWARD, "compute.scan": True, "model.layers": 4}
        setup = recipes.new_setup("bert", changes | {"start.random": True})  # A plain loop has no gain.
        step, directory = setup.step(), toy_run.scratch()
        state = step.start(setup.first_weights())
        self.assertIn("encoder.blocks.1:3:1.ffn.up.kernel", state.weights)
        for number, rate in enumerate(RATES):
            if number == 1:
                sound = jax.tree.map(np.array, state.weights)
                broken = state._replace(weights=jax.tree.map(lambda x: x * np.nan, state.weights))
                state, outcome = step(broken, setup.data.batches[0], 0, 1.0)
                self.assertFalse(outcome.applied)
                with Checkpoints(directory, keep=1, keep_best=False) as checkpoints:
                    checkpoints.save(1, *step.to_save(state._replace(weights=sound)))
                state = step.restored(functools.partial(restore, directory / "1"))
            state, _ = step(state, setup.data.batches[number], number, rate)

        theirs = optax.chain(optax.clip_by_global_norm(1.0), awkward(lambda n: jax.numpy.array(RATES)[n]))
        ours, expected = step.to_save(state).weights, plain_loop(setup, theirs)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), ours, expected)

    def test_it_sees_the_whole_token_table_and_its_state_is_counted_in_the_estimate_of_memory(self):
        setup = recipes.new_setup("bert", {"optimizer.kind": "optax:lion"})
        step = TrainStep(
            setup.config, setup.objective, setup.model_def, setup.mesh, 1, EmbeddingSubset(np.arange(5))
        )
        self.assertEqual(
            step.abstract_state.optimizer[0].mu[TOKEN_TABLE].shape, setup.model_def.shapes[TOKEN_TABLE]
        )
        memory = setup.memory.estimate(setup.data.batches[0], 4, False)
        self.assertEqual(memory.optimizer, memory.weights + 8)  # One moment, and two counts.

    def test_one_without_any_state_is_saved_and_restored(self):
        weights, state = {"a.kernel": np.ones(2, np.float32)}, optax.scale(-1).init({})
        with Checkpoints(directory := toy_run.scratch(), keep=1, keep_best=False) as checkpoints:
            checkpoints.save(1, weights, state)
        self.assertEqual(restore(directory / "1", "optimizer", state), state)
        np.testing.assert_equal(restore(directory / "1", "weights", weights), weights)


if __name__ == "__main__":
    absltest.main()
