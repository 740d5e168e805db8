import numpy as np
from absl.testing import absltest, parameterized

import mlm
from tests import toy_run
from tests.hub.references import save_reference, torch

TEXTS = ["a [MASK] cat", "the quick brown fox jumps over the lazy dog", ""]


class EncodeTest(parameterized.TestCase):
    @parameterized.parameters(
        ("bert", ""), ("deberta", ""), ("deberta_v2", ""), ("modernbert", ""), ("t5", "encoder")
    )
    def test_states_and_attention_are_those_of_transformers(self, variant, head):
        reference = save_reference(directory := toy_run.scratch(), variant, head)
        reference = type(reference).from_pretrained(directory, attn_implementation="eager")
        for found in mlm.load(directory).encode(TEXTS, hidden_states=True, attentions=True):
            with torch.no_grad():
                wanted = reference(
                    torch.tensor([found.ids]), output_hidden_states=True, output_attentions=True
                )
            np.testing.assert_allclose(found.last_hidden_state, wanted.last_hidden_state[0], atol=3e-5)
            for name in ("hidden_states", "attentions"):
                for ours, theirs in zip(getattr(found, name), getattr(wanted, name), strict=True):
                    np.testing.assert_allclose(ours, theirs[0], atol=3e-5, rtol=1e-4, err_msg=name)

    def test_tokens_and_offsets_line_up_also_where_a_text_is_cut(self):
        save_reference(directory := toy_run.scratch(), "bert", "")
        model = mlm.load(directory)
        with self.assertLogs("mlm") as logs:
            long, short = model.encode(["ab " * 40, "on [MASK]"])
        self.assertIn("Truncated 1 of 2 texts to 48 tokens", logs.output[0])
        self.assertEqual(short.tokens, ["[CLS]", "o", "##n", "[MASK]", "[SEP]"])
        self.assertEqual(short.offsets, [(0, 0), (0, 1), (1, 2), (3, 9), (0, 0)])
        self.assertEqual((short.hidden_states, short.attentions), (None, None))
        self.assertEqual({len(long.tokens), len(long.offsets), len(long.last_hidden_state)}, {48})
        self.assertEqual(model.encode([]), [])
        for given, message in [("one text", "in brackets"), ([3], "is a text, not 3")]:
            with self.assertRaisesRegex(mlm.UserError, message):
                model.encode(given)

    def test_an_onnx_export_refuses_and_does_not_offer_it(self):
        save_reference(directory := toy_run.scratch(), "bert", "classify")
        mlm.load(directory).export(directory / "onnx", format="onnx")
        model = mlm.load(directory / "onnx")
        self.assertEndsWith(repr(model), "methods:   predict, predict_file, evaluate")
        with self.assertRaisesRegex(mlm.UserError, "an ONNX export gives no hidden states"):
            model.encode(TEXTS)


if __name__ == "__main__":
    absltest.main()
