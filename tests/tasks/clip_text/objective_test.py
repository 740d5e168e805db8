import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from scipy.special import logsumexp

import mlm
from mlm.models.architecture import HeadSpec
from mlm.models.heads import LOG_SCALE, scale_of
from mlm.models.model import ModelDef
from mlm.optim.optimizer import decays
from mlm.pipeline.items import Shape, lay_out, spread
from mlm.tasks.clip_text.objective import LockedImage
from mlm.text.readers.examples import Captioned
from mlm.text.readers.image_vectors import ImageVector
from tests import task_models
from tests.hub.references import torch, transformers

SPEC = HeadSpec(outputs=6, pooling="mean", unit_length=True)
IMAGES = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32)
PAIRS = [("a cat", 0), ("the sea", 1), ("red", 2), ("two old oxen", 3)]
PROJECTION = "heads.embed.output.embedding"


def examples(pairs):
    return [
        Captioned(text, ImageVector(IMAGES, row, 6, (row + 1) << 32), place="here") for text, row in pairs
    ]


def config():
    loaded = mlm.load_config("clip_text")
    loaded.data.length, loaded.train.batch = task_models.LENGTH, 6
    return loaded


@functools.cache
def compiled(parts):
    loaded = task_models.loaded("bare").loaded
    task = LockedImage(config(), loaded.tokenizer, SPEC)
    task.parts = parts
    model_def = ModelDef.of(loaded.architecture, {"embed": SPEC, **task.other_heads})
    random = np.random.default_rng(1)
    weights = {name: random.normal(size=shape).astype(np.float32) for name, shape in model_def.shapes.items()}

    def loss(weights, batch):
        total, count = task.terms(model_def.bind(weights), batch, None)["loss"]
        return total / count

    return task, weights | loaded.weights | task.head_start(), jax.jit(jax.value_and_grad(loss))


def ours(pairs, parts=1):
    task, weights, loss_and_gradients = compiled(parts)
    items = [item for unit in task.units(examples(pairs)) for item in unit]
    arrangement = spread([len(item.tokens) for item in items], 32, rows=2)
    return loss_and_gradients(weights, lay_out(items, arrangement, Shape(2, 32, 4), 0))


def their_logits(pairs):
    """By transformers' BERT, and the tensors to differentiate by."""
    (_, bert, tokenizer), weights = task_models.saved("bare"), compiled(1)[1]
    leaves = {
        name: torch.tensor(np.asarray(weights[name]), requires_grad=True) for name in (PROJECTION, LOG_SCALE)
    }
    pooled = torch.stack([bert(**tokenizer(x, return_tensors="pt"))[0][0].mean(0) for x, _ in pairs]).detach()
    texts = pooled @ leaves[PROJECTION].T + torch.tensor(weights["heads.embed.bias"])
    cosines = torch.cosine_similarity(texts[:, None], torch.tensor(IMAGES[[row for _, row in pairs]]), dim=-1)
    return leaves[LOG_SCALE].exp() * cosines, leaves


class LossTest(absltest.TestCase):
    def test_loss_and_gradients_are_those_of_transformers_clip(self):
        logits, leaves = their_logits(PAIRS)
        (expected := transformers.models.clip.modeling_clip.image_text_contrastive_loss(logits)).backward()
        loss, gradients = ours(PAIRS)
        self.assertAlmostEqual(float(loss), expected.item(), delta=1e-4)
        for name, leaf in leaves.items():
            np.testing.assert_allclose(gradients[name], leaf.grad, atol=1e-4)

    def test_no_copy_of_a_caption_or_an_image_is_a_negative(self):
        pairs = [("a cat", 0), ("A cat", 1), ("a pet", 0), ("the sea", 2), ("a pet", 3)]
        # Rows are captions. "A cat" goes with the third pair's image too, since that is the first's.
        rivals = np.array(
            [[1, 0, 0, 1, 1], [0, 1, 0, 1, 1], [0, 1, 1, 1, 0], [1, 1, 1, 1, 1], [0, 1, 0, 1, 1]]
        )
        logits = np.where(rivals, their_logits(pairs)[0].detach().numpy(), -np.inf)
        expected = (logsumexp(logits, 0) + logsumexp(logits, 1)).mean() / 2 - logits.diagonal().mean()
        self.assertAlmostEqual(float(ours(pairs)[0]), expected, delta=1e-4)

    def test_a_batch_in_parts_keeps_all_its_negatives(self):
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), ours(PAIRS), ours(PAIRS, 2))


class TemperatureTest(absltest.TestCase):
    def test_beyond_a_bound_only_gradients_that_lead_back_pass(self):
        for log_scale, scale, passing in (
            (9.0, 100, [0, 100]),
            (-2.0, 1, [-1, 0]),
            (math.log(7), 7, [-7, 7]),
        ):
            value, back = jax.vjp(scale_of, jnp.array([log_scale]))
            np.testing.assert_allclose(
                [value, *(back(x)[0][0] for x in (-1.0, 1.0))], [scale, *passing], 1e-5
            )

    def test_it_has_no_weight_decay(self):
        decayed = decays(compiled(1)[1])
        self.assertEqual((decayed[LOG_SCALE], decayed[PROJECTION]), (False, True))


class RefusalTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"task.scale": 101.0}, PAIRS, "between 1 and 100"),
        ({"task.sizes": "4"}, PAIRS, "task.sizes belongs"),
        ({"train.batch": 1}, PAIRS, "nothing to contrast"),
        ({}, [*PAIRS, ("", 4)], "no caption to train on"),
        ({}, [("a cat", 0), ("a cat", 1)], "the same caption"),
        ({}, [("a cat", 0), ("a dog", 0)], "the same image vector"),
    )
    def test_what_cannot_be_learnt_from_is_refused(self, changes, pairs, message):
        (changed := config()).update_from_flattened_dict(changes)
        with self.assertRaisesRegex(mlm.UserError, message):
            LockedImage.head_options(changed, None, examples(pairs))


if __name__ == "__main__":
    absltest.main()
