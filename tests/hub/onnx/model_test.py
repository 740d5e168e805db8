"""The graph against transformers for each family, and against JAX for what only mlm has."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
from absl.testing import absltest, parameterized

import mlm
from mlm.hub.importing import read_directory
from mlm.hub.loaded_model import LoadedModel
from mlm.hub.onnx.exporting import gap_to_jax
from mlm.hub.onnx.matrices import Int8Matrices
from mlm.hub.onnx.model import build_graph
from mlm.hub.onnx.session import Session, padded
from mlm.models.architecture import Architecture, HeadSpec, masked_lm_head
from mlm.models.model import ModelDef
from mlm.pipeline.items import Item
from mlm.tasks.embed.objective import MEAN_POOLED
from mlm.text.tokenizers import load_tokenizer
from tests.hub import references
from tests.hub.references import torch

SIZES = {"vocab_size": 64, "width": 16, "heads": 2, "head_width": 8, "ffn_width": 24, "embedding_width": 16}
OWN = Architecture(**SIZES, layers=2, max_length=48, window=3, global_every=2, local_rotary_base=50.0)
DEBERTA = dataclasses.replace(
    OWN, **mlm.DEBERTA_BLOCK | {"relative_buckets": 7, "relative_distance": 12}, window=0, layers=1
)


def sessions_of(loaded, heads, matrices=None):
    model = ModelDef.of(loaded.architecture, loaded.heads).bind(loaded.weights)
    graph = build_graph(model, heads, matrices)
    return {head: Session(graph, head, "the graph") for head in heads}


def in_transformers(model, head, items):
    rows = {name: torch.tensor(values) for name, values in padded(items).items()}
    if getattr(model.config, "type_vocab_size", 0) < 2:
        del rows["token_type_ids"]
    with torch.no_grad():
        found = model(**rows)
    if head == "embed":
        sums = (found.last_hidden_state * rows["attention_mask"][..., None]).sum(dim=1)
        return torch.nn.functional.normalize(sums).numpy()
    if head == "answer":
        return np.stack([found.start_logits, found.end_logits], axis=-1)
    return found.logits.numpy()[..., None] if head == "replaced" else found.logits.numpy()


class GraphTest(parameterized.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))

    @parameterized.parameters(
        ("bert", "classify"),
        ("bert", "answer"),
        ("minilm", "masked_lm"),
        ("roberta", "masked_lm"),
        ("distilbert", "tag"),
        ("electra", "replaced"),
        ("mpnet", "classify"),
        ("albert", "masked_lm"),
        ("deberta", "classify"),
        ("deberta_v2", "tag"),
        ("deberta_v3", "classify"),
        ("modernbert", "classify"),
        ("modernbert_wide", "classify"),
        ("t5", "embed"),
        ("t5_v1_1", "embed"),
    )
    def test_gives_what_transformers_does_at_any_shape(self, variant, head):
        model = references.save_reference(self.directory, variant, "encoder" if head == "embed" else head)
        loaded = read_directory(self.directory, variant, on_host=True)
        loaded.heads.setdefault("embed", MEAN_POOLED)
        session = sessions_of(loaded, [head])[head]
        for lengths in [(40, 5, 9), (1,), (17, 17)]:
            items = [Item(ids, second=len(ids) // 2) for ids in references.random_documents(lengths)]
            for found, row in zip(session.batch(items), in_transformers(model, head, items), strict=True):
                np.testing.assert_allclose(found, row[: len(found)], atol=1e-4)

        rounded = sessions_of(loaded, [head], Int8Matrices(rotated=head != "classify"))[head]
        items = [Item(ids) for ids in references.random_documents((40, 5, 9, 33))]
        for item, found, exact in zip(items, rounded.batch(items), session.batch(items), strict=True):
            np.testing.assert_allclose(found, rounded.batch([item])[0], atol=1e-5)  # Without neighbours.
            self.assertBetween(np.linalg.norm(found - exact) / np.linalg.norm(exact), 1e-5, 0.2)

    @parameterized.named_parameters(
        (
            "own_block_with_windows",
            OWN,
            {
                "masked_lm": masked_lm_head(OWN),
                "embed": HeadSpec(
                    outputs=5, pooling="max", dense_width=8, activation="tanh", unit_length=True
                ),
            },
        ),
        (
            "mask_decoder",
            DEBERTA,
            {
                "masked_lm": masked_lm_head(DEBERTA),
                "mask_decoder": HeadSpec(kind="mask_decoder", outputs=0, positions=48),
                "embed": HeadSpec(outputs=0, pooling="first"),
            },
        ),
        (
            "detector_that_sees_the_first_token",
            dataclasses.replace(DEBERTA, convolution_width=3),
            {
                "replaced": HeadSpec(kind="detector", outputs=1, dense_width=16),
                "embed": HeadSpec(outputs=4, pooling="first", output_bias=False, input_scale=0.5),
            },
        ),
    )
    def test_gives_what_jax_does(self, architecture, heads):
        references.write_vocabulary(self.directory)
        random, shapes = np.random.default_rng(0), ModelDef.of(architecture, heads).shapes
        weights = {
            name: (name.endswith("scale") + 0.3 * random.standard_normal(shape)).astype(np.float32)
            for name, shape in shapes.items()
        }
        loaded = LoadedModel(
            architecture=architecture, heads=heads, weights=weights, tokenizer=load_tokenizer(self.directory)
        )
        gap = gap_to_jax(loaded, sessions_of(loaded, [h for h in heads if h != "mask_decoder"]))
        self.assertLess(gap.absolute, 1e-4)


if __name__ == "__main__":
    absltest.main()
