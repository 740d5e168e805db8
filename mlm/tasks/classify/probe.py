"""A linear classifier on fixed vectors, and the calibration of its probabilities."""

from typing import NamedTuple

import numpy as np

INVERSE_PENALTY = 20.0  # As scikit-learn's C, for vectors that are centred and of length 1 on average.
_BIAS_SCALE = 3.0  # The bias is penalised too, though less, or a class without examples would have none.


class Probe(NamedTuple):
    matrix: np.ndarray  # [classes, D]
    bias: np.ndarray

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        return vectors @ self.matrix.T + self.bias

    def scaled(self, factor: float) -> "Probe":
        return Probe(factor * self.matrix, factor * self.bias)


def fit_probe(vectors: np.ndarray, labels: np.ndarray, classes: int) -> Probe:
    """Multinomial logistic regression. Vectors are standardised, since some models' all lie close together.

    >>> probe = fit_probe(vectors := np.array([[1.0], [2.0], [8.0]]), np.array([0, 0, 1]), 2)
    >>> probe(vectors).argmax(axis=1).tolist()
    [0, 0, 1]
    """
    import scipy.optimize  # Every command would wait for it.
    import scipy.special

    centre = vectors.mean(axis=0, dtype=np.float64)
    spread = max(float(np.sqrt(np.square(vectors - centre).sum(axis=1).mean())), 1e-6)
    inputs = np.pad((vectors - centre) / spread, [(0, 0), (0, 1)], constant_values=_BIAS_SCALE)
    targets = np.eye(classes)[labels]

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logs = scipy.special.log_softmax(inputs @ flat.reshape(classes, -1).T, axis=1)
        gradient = ((np.exp(logs) - targets).T @ inputs).ravel()
        return flat @ flat / (2 * INVERSE_PENALTY) - (logs * targets).sum(), gradient + flat / INVERSE_PENALTY

    start, limit = np.zeros(classes * inputs.shape[1]), {"maxiter": 300, "ftol": 1e-7}
    found = scipy.optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=limit)
    weights = found.x.reshape(classes, -1)
    matrix = weights[:, :-1] / spread
    return Probe(matrix, _BIAS_SCALE * weights[:, -1] - matrix @ centre)


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """What held-out `logits` must be divided by to be calibrated (Guo et al. 2017).

    Targets are smoothed as in Platt 1999, so that a few examples that are all right do not imply certainty.
    """
    import scipy.optimize
    import scipy.special

    (count, classes), doubt = logits.shape, 1 / (len(logits) + 2)
    targets = np.full((count, classes), doubt / (classes - 1))
    targets[np.arange(count), labels] = 1 - doubt

    def loss(log_temperature: float) -> float:
        return -(targets * scipy.special.log_softmax(logits / np.exp(log_temperature), axis=1)).sum()

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-3, 3), method="bounded").x))
