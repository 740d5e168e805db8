import dataclasses
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

from mlm.errors import UserError
from mlm.hub.importing import import_model
from mlm.models import kernels
from mlm.models.model import ModelDef
from tests.hub.references import LABELS, VARIANTS, random_documents, save_reference, torch
from tests.marks import slow

from tests.hub import peer  # isort: skip  Only after the check that PyTorch is there.


TOLERANCE = 1e-4
PRETRAINED = [(variant, "generate" if "t5" in variant else "masked_lm") for variant in VARIANTS]
WITH_TASKS = (
    "bert",
    "roberta",
    "mpnet",
    "distilbert",
    "electra",
    "albert",
    "deberta",
    "deberta_v3",
    "modernbert",
)
FINE_TUNED = [(variant, head) for variant in WITH_TASKS for head in ("classify", "tag", "answer")]


def named(cases):
    return parameterized.named_parameters((f"{variant}_{head}", variant, head) for variant, head in cases)


class FamiliesTest(parameterized.TestCase):
    def setUp(self):
        self.directory = Path(self.create_tempdir())

    @named([*PRETRAINED, ("electra", "replaced")])
    @slow
    def test_logits_loss_and_gradients_match_transformers(self, variant, head):
        # Rows of 36 lie above three of one ModernBERT's windows and below three of the other's, and their
        # first document reaches past the last bucket of DeBERTa and T5.
        model, documents = save_reference(self.directory, variant, head), random_documents()
        loaded = import_model(str(self.directory))
        if head == "generate":
            targets = random_documents((17, 6, 2), seed=1)
        elif head == "replaced":
            targets = [document % 2 for document in random_documents(seed=1)]
        else:
            targets = [
                np.where(np.arange(len(row)) % 3, peer.IGNORED, row) for row in random_documents(seed=1)
            ]

        gaps = peer.compare(loaded, model, documents, targets)

        self.assertEqual((list(loaded.heads), loaded.unused), ([head], {}))
        for name, gap in vars(gaps).items():
            self.assertLess(gap, TOLERANCE, name)

    @named([*FINE_TUNED, ("modernbert_wide", "classify"), ("bert", "next_sentence")])
    def test_a_task_head_gives_the_same_logits_from_the_same_states(self, variant, head):
        model = save_reference(self.directory, variant, head)
        loaded, inputs = import_model(str(self.directory)), peer.peer_inputs(model, random_documents())
        with torch.no_grad():
            hidden, theirs = model.base_model(**inputs).last_hidden_state, model(**inputs)
        expected = (
            torch.stack([theirs.start_logits, theirs.end_logits], -1) if head == "answer" else theirs.logits
        )

        ours = ModelDef.of(loaded.architecture, loaded.heads).bind(loaded.weights)
        logits = ours.logits(head, hidden.numpy(), inputs["attention_mask"].numpy())

        self.assertEqual((list(loaded.heads), loaded.unused), ([head], {}))
        self.assertEqual(loaded.heads[head].labels, LABELS if head in ("classify", "tag") else ())
        np.testing.assert_allclose(logits, expected, atol=TOLERANCE)

    @parameterized.parameters("albert", "mpnet")
    def test_a_pooler_alone_is_no_classifier(self, variant):
        save_reference(self.directory, variant, "")
        loaded = import_model(str(self.directory))
        self.assertEqual((list(loaded.heads), loaded.unused), (["pooler"], {}))

    @mock.patch.object(kernels, "LONGEST_WHOLE", 4096)  # XLA counts only one turn of a loop over blocks.
    def test_a_local_layer_costs_in_proportion_to_the_length(self):
        save_reference(self.directory, "modernbert", num_hidden_layers=2)
        architecture = import_model(str(self.directory)).architecture

        def operations(layers, length):
            model_def = ModelDef.of(dataclasses.replace(architecture, layers=layers), {})
            weights = {name: np.zeros(shape, np.float32) for name, shape in model_def.shapes.items()}
            encode = jax.jit(lambda weights, tokens: model_def.bind(weights).encoder(tokens))
            return encode.lower(weights, np.zeros((1, length), np.int32)).cost_analysis()["flops"]

        # The first layer is global and the second local.
        short, long = ([operations(layers, length) for layers in (1, 2)] for length in (1024, 4096))
        self.assertGreater(long[0] / short[0], 12)
        self.assertBetween((long[1] - long[0]) / (short[1] - short[0]), 3.5, 4.5)

    @parameterized.parameters((1, 512), (3, 510))
    def test_roberta_is_as_long_as_its_padding_id_leaves_room_for(self, pad_id, usable):
        model = save_reference(
            self.directory,
            "roberta",
            "",
            pad_token_id=pad_id,
            max_position_embeddings=514,
            num_hidden_layers=1,
        )
        loaded, (tokens,) = import_model(str(self.directory)), random_documents([usable])
        model_def = ModelDef.of(loaded.architecture, loaded.heads)

        @jax.jit
        def run(weights, tokens):
            ours = model_def.bind(weights)
            hidden = ours.encoder(tokens[None])
            return hidden, ours.logits("pooler", hidden)

        hidden, pooled = run(loaded.weights, tokens)
        with torch.no_grad():
            expected = model(torch.tensor(tokens[None]))
        self.assertEqual(loaded.architecture.max_length, usable)
        np.testing.assert_allclose(hidden, expected.last_hidden_state, atol=TOLERANCE)
        np.testing.assert_allclose(pooled, expected.pooler_output, atol=TOLERANCE)
        with self.assertRaisesRegex(UserError, f"{usable + 1} is beyond the model's {usable}"):
            run(loaded.weights, np.append(tokens, tokens[0]))


if __name__ == "__main__":
    absltest.main()
