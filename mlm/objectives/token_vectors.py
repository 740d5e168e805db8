"""First token vectors, from counts of the tokens' neighbours in the training text.

Training would take millions of tokens to find out which tokens are alike. Counting takes seconds. The method
is Hellinger PCA (Lebret and Collobert 2014), on the token before and the token after.
"""

from collections.abc import Iterable

import numpy as np
import scipy.sparse

from mlm.pipeline.packing import Rows

TOKENS_PER_ID = 1_500  # So much text is counted for each id in the vocabulary...
MAX_TOKENS = 1 << 25  # ...but no more than this.
_ROUNDS = 2  # Of subspace iteration.
_COLUMNS = 32
_BLOCK = 8_192  # Rows that are held in float64 at a time.


def count_neighbours(parts: Iterable[Rows], vocabulary: int) -> scipy.sparse.csr_array:
    """[V, V]: how often the row's token stands just before the column's, in one document."""
    counts = scipy.sparse.csr_array((vocabulary, vocabulary), dtype=np.float32)
    for rows in parts:
        tokens, segments = rows["tokens"], rows["segments"]
        together = (segments[:, :-1] == segments[:, 1:]) & (segments[:, 1:] > 0)
        pairs = tokens[:, :-1][together], tokens[:, 1:][together]
        counts += scipy.sparse.csr_array((np.ones(len(pairs[0]), np.float32), pairs), counts.shape)
    return counts


def token_vectors(counts: scipy.sparse.csr_array, width: int, rng: np.random.Generator) -> np.ndarray:
    """[V, width], with a root mean square of 1 in each row, or zeros for a token that was not seen."""
    profiles = scipy.sparse.hstack([_root_shares(counts), _root_shares(counts.T.tocsr())], format="csr")
    leading = _times(profiles, rng.standard_normal((profiles.shape[1], width), np.float32))
    for _ in range(_ROUNDS):
        leading = _times(profiles, _times(profiles.T, leading @ _gram_power(leading, -1 / 2)))
    # Each direction now has the square of its singular value, and should have the root (Levy et al. 2015).
    vectors = leading @ _gram_power(leading, -3 / 8)
    seen = np.diff(profiles.indptr)[:, None] > 0
    vectors = seen * (vectors - vectors.sum(axis=0) / max(1, int(seen.sum())))
    return vectors / np.sqrt(np.square(vectors).mean(axis=1, keepdims=True) + 1e-12)


def _times(sparse: scipy.sparse.sparray, x: np.ndarray) -> np.ndarray:
    """A few columns at a time stay in the processor's cache, which is three times as fast."""
    return np.hstack([sparse @ x[:, start : start + _COLUMNS] for start in range(0, x.shape[1], _COLUMNS)])


def _root_shares(counts: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    return (scipy.sparse.diags_array(1 / np.maximum(counts.sum(axis=1), 1)) @ counts).sqrt()


def _gram_power(x: np.ndarray, power: float) -> np.ndarray:
    """(x'x) to a power. Directions that a small text leaves empty stay so."""
    blocks = (x[start : start + _BLOCK].astype(np.float64) for start in range(0, len(x), _BLOCK))
    values, directions = np.linalg.eigh(np.asarray(sum(block.T @ block for block in blocks)))
    kept = values > 1e-12 * values[-1]
    return (directions[:, kept] * values[kept] ** power @ directions[:, kept].T).astype(np.float32)
