"""A small seeded corpus, and the tokenizers that the tests share."""

import functools
import io
import json
import random
from pathlib import Path

import sentencepiece
from hypothesis import settings
from hypothesis import strategies as st

from mlm.text.tokenizers import TokenizerSettings, train_tokenizer
from tests.text.tokenizers.awkward import AWKWARD_TEXTS

SIZE = 700
SYLLABLES = ["ka", "lo", "mi", "ter", "un", "ing", "sa", "po", "ve", "dri", "ex", "qu", "ny", "bel", "é"]
PROSE = "The cat sat on the mat. It is a [MASK] (not a [CLS], [SEP] or <s>), and 1000 more: Zw, J, f, g, h!"

quickly = settings(max_examples=150, derandomize=True, deadline=None, database=None)
any_text = st.lists(
    st.one_of(
        st.sampled_from([*SYLLABLES, " ", " ", "\n", "0", "00", ".", "\u0301", "<0x41>"]),
        st.sampled_from(sorted(set("".join(AWKWARD_TEXTS)))),
        st.characters(codec="utf-8"),
    ),
    max_size=25,
).map("".join)


@functools.cache
def corpus():
    rng = random.Random(0)
    words = ["".join(rng.choices(SYLLABLES, k=rng.randint(1, 4))) for _ in range(1500)]
    words += ["1" + "0" * zeros for zeros in range(6)] * 5
    return tuple(f"{' '.join(rng.choices(words, k=60))}.\n{PROSE}" for _ in range(100))


@functools.cache
def trained(kind, *, lowercase=False, strip_accents=False):
    chosen = TokenizerSettings(kind=kind, size=SIZE, lowercase=lowercase, strip_accents=strip_accents)
    return train_tokenizer(corpus(), chosen)


def sentencepiece_model(**options):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()[:20]), model_writer=written, vocab_size=150, minloglevel=2, **options
    )
    return written.getvalue()


def pieces(tokenizer, ids):
    return [tokenizer.piece(token_id) for token_id in ids]


def scratch(test):
    return Path(test.create_tempdir().full_path)


def reference(directory, model_type=None):
    """What transformers makes of `directory`, once a config.json there names `model_type`."""
    from transformers import AutoTokenizer  # Slow to import, and most tests do without it.

    if model_type:
        (directory / "config.json").write_text(json.dumps({"model_type": model_type}))
    return AutoTokenizer.from_pretrained(directory)


def assert_same_ids(test, tokenizer, theirs, texts=AWKWARD_TEXTS):
    for text in texts:
        test.assertEqual(
            tokenizer.encode(text).ids, theirs.encode(text, add_special_tokens=False), repr(text)
        )


def assert_same_queries(test, tokenizer, theirs):
    for query in ("The [MASK].", "[MASK] sat  [MASK] on", "a[MASK][MASK]s\n[MASK] "):
        expected = theirs.encode(query.replace("[MASK]", theirs.mask_token), add_special_tokens=False)
        test.assertEqual(tokenizer.encode_query(query).ids, expected, query)
