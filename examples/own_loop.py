"""A training loop of one's own, from the pieces: batches, masking, model and loss."""

import jax
import optax

import mlm

STEPS = 100

config = mlm.load_config("mlm_base:tiny")  # Without `data.train`, it reads the demonstration's text.
experiment = mlm.Experiment.of(config)
objective, batches = experiment.objective, experiment.data.batches
optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 2e-3, STEPS // 10, STEPS))


def loss(weights, batch, dropout_keys):
    terms = objective.terms(experiment.model_def.bind(weights), batch, dropout_keys)
    return sum(weight * terms[name].total / terms[name].n for name, weight in objective.loss_weights.items())


@jax.jit
def update(weights, state, rows, key):
    masking_keys, dropout_keys = jax.random.split(key, (2, len(rows["tokens"])))  # One of each for a row.
    batch = objective.corrupt_batch(masking_keys, rows)
    value, gradients = jax.value_and_grad(loss)(weights, batch, dropout_keys)
    updates, state = optimizer.update(gradients, state, weights)
    return optax.apply_updates(weights, updates), state, value


weights = experiment.first_weights()
state = optimizer.init(weights)
for step in range(STEPS):
    weights, state, value = update(weights, state, batches[step], jax.random.key(step))
    if step % 20 == 0:
        print(f"step {step}: loss {value:.3f}")

print(f"held-out loss {experiment.evaluator()(weights)['loss']:.3f}")
print(experiment.model(weights).fill("The default [MASK] is zero.", top=3))
