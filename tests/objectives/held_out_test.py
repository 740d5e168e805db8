import random

import numpy as np
from absl.testing import absltest, parameterized

from mlm.objectives.held_out import TRAINED_ON, split_text
from mlm.pipeline.packing import PackedRows
from mlm.pipeline.pairs import PairedRows
from mlm.text.store.copies import CopyFinder
from tests.pipeline.stores import store_of
from tests.text.tokenizers.samples import corpus, trained


def store_of_texts(texts, kind="bpe"):
    return store_of([np.array(trained(kind).encode(text).ids) for text in texts])


def split(train, valid=None, tokens=2_000):
    (source,), caveat = split_text({"": train}, {"": valid} if valid else {}, tokens, trained("bpe"), 2)
    return source, caveat


def seen(source, rows):
    """The documents of which some part is trained on."""
    training = source.training_rows(rows, 1.0)
    kept = np.setdiff1d(np.arange(len(rows)), training.held_out).tolist()
    parts = [list(training.rows.parts(row)) for row in kept]
    assert all(parts), "an empty row is trained on"
    return {part.document for each in parts for part in each}


def measured(source):
    return {part.document for row in source.valid.indices.tolist() for part in source.valid.rows.parts(row)}


def random_rows(lengths, length=32):
    rng, ids = np.random.default_rng(0), np.flatnonzero(trained("bpe").is_text)
    store = store_of([rng.choice(ids, count) for count in lengths])
    return PackedRows(store, length, trained("bpe").special)


class SplitTest(parameterized.TestCase):
    @parameterized.parameters((1, 40, 2_000), (100, 900, 100), (5_000, 9_000, 4))
    def test_each_document_is_on_one_side_at_any_length_of_row(self, shortest, longest, count):
        rows = random_rows(np.random.default_rng(1).integers(shortest, longest, count))
        source, caveat = split(rows)
        self.assertEmpty(caveat)
        for each in (rows, PackedRows(rows.store, 256, rows.special)):
            self.assertNoCommonElements(seen(source, each), measured(source))
            self.assertCountEqual([*seen(source, each), *source.documents], range(count))
        kept = np.repeat(~np.isin(np.arange(count), source.documents), np.diff(rows.store.offsets))
        counts = np.bincount(rows.store.tokens[:][kept], minlength=len(source.counts))
        np.testing.assert_array_equal(source.counts, counts)

    def test_a_title_among_books_is_not_all_that_is_held_out(self):
        self.assertEqual(measured(split(random_rows([9_000, 8_000, 5, 9_000]))[0]), {1})

    def test_a_sentence_pair_borrows_nothing_from_the_other_side(self):
        tokenizer, sentences = trained("bpe"), ["Ka lo mi. Sa po ve. Ka mi lo. "] * 60
        store = store_of_texts([text * 4 for text in sentences[:30]] + ["Qu ex. Ny ex qu. " * 30] * 3)
        held_out, theirs = np.arange(30, 33), np.setdiff1d(store.tokens[:], store.tokens[: store.offsets[30]])
        rows = PairedRows(store, 32, tokenizer).without(held_out)
        self.assertNotEmpty(theirs)
        self.assertFalse(np.isin(rows.take(np.arange(len(rows)))["tokens"], theirs).any())

    def test_copies_of_named_documents_are_not_trained_on(self):
        texts, special = [text.partition("\n")[0] for text in corpus()], trained("bpe").special
        copies = [text.replace("a", "A").replace(" ", "  ") for text in texts[:20]]
        train, valid = (PackedRows(store_of_texts(each), 32, special) for each in (texts, copies))
        source, caveat = split(train, valid)
        self.assertEqual((seen(source, train), caveat), (set(range(20, 100)), ""))
        self.assertEqual(split(train, train)[1], TRAINED_ON)

    def test_figures_that_mean_little_have_a_caveat(self):
        self.assertIn("too few to rely on", split(random_rows([20] * 100))[1])
        self.assertIn("whose other parts are trained on", split(random_rows([50_000]))[1])


class CopyFinderTest(parameterized.TestCase):
    @parameterized.parameters("bpe", "wordpiece", "sentencepiece")
    def test_case_and_spacing_do_not_count_and_order_does(self, kind):
        words = ["ka", "lo", "mi", "ter"] * 5
        orders = [" ".join(random.Random(seed).sample(words, len(words))) for seed in range(30)]
        texts = [*orders, orders[3].replace("t", "T"), orders[3].replace(" ", "", 7), f"{orders[3]} ka"]
        finder, store = CopyFinder(trained(kind)), store_of_texts(texts, kind)
        finder.add(store, 3, 4)
        self.assertEqual(finder.find(store).tolist(), [3, 30, 31])


if __name__ == "__main__":
    absltest.main()
