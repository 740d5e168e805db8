import numpy as np
from absl.testing import absltest, parameterized

from tests import recipes


class MasksTest(parameterized.TestCase):
    @parameterized.parameters(("bert", "wordpiece"), ("mlm_base", "sentencepiece"), ("roberta", "bpe"))
    def test_a_word_of_several_pieces_is_chosen_whole_or_not_at_all(self, name, kind):
        setup = recipes.new_setup(name, {"masking.unit": "word", "masking.rate": 0.4})
        tokenizer = setup.start.tokenizer
        encoding = tokenizer.encode(text := "Kamo zenpaloritu ka mo.")
        inside = [5 < end <= text.index(" ka") for _, end in encoding.offsets]
        self.assertEqual((tokenizer.kind, sum(inside) >= 3), (kind, True))
        tokens = np.tile([tokenizer.special.start, *encoding.ids * 2, tokenizer.special.end], (200, 1))
        chosen = recipes.corrupt(setup.objective, {"tokens": tokens, "segments": np.ones_like(tokens)})[
            "chosen"
        ]
        self.assertEqual(set(chosen[:, 1 + np.flatnonzero(inside)].sum(axis=1)), {0, sum(inside)})


if __name__ == "__main__":
    absltest.main()
