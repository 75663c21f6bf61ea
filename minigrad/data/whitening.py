"""The Ladder paper's preprocessing of CIFAR-10: contrast normalisation, then ZCA whitening."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minigrad.arrays import HostArray
from minigrad.data.checks import as_numbers, check_rows, flatten
from minigrad.saving.saveable import Saveable

_CHUNK = 2048  # images handled at a time, in float64
_MOST_VALUES = 16384  # per image: the covariance then takes 2 GB


class Whitening(Saveable):
    """Fit on training images, then call on any images of the same shape.

        whiten = Whitening(train)
        train, test = whiten(train), whiten(test)

    Each image loses its own mean and is scaled to L2 norm `norm`. With μ and C the mean and the
    covariance of the training images after that step, x becomes (x − μ)(C + ridge·I)^(−1/2).
    `mean` is μ and `matrix` is that inverse square root.
    """

    def __init__(self, train: ArrayLike, *, norm: float = 55.0, ridge: float = 0.1) -> None:
        if not (norm > 0 and ridge > 0):
            raise ValueError(f"norm and ridge must be positive, not {norm} and {ridge}")
        rows = check_rows(flatten(as_numbers(train, "images")), name="images")
        count, width = rows.shape
        if width > _MOST_VALUES:
            raise ValueError(f"whitening takes at most {_MOST_VALUES} values an image, not {width}")
        self.norm = norm
        mean = np.sum([chunk.sum(axis=0) for chunk in self._normalised(rows)], axis=0) / count
        scatter = np.zeros((width, width))
        for chunk in self._normalised(rows):
            chunk -= mean
            scatter += chunk.T @ chunk
        variances, axes = np.linalg.eigh(scatter / count)
        axes *= (np.maximum(variances, 0) + ridge) ** -0.25
        self.mean: NDArray[np.float32] = mean.astype(np.float32)
        self.matrix: NDArray[np.float32] = (axes @ axes.T).astype(np.float32)

    def __call__(self, images: ArrayLike) -> NDArray[np.float32]:
        """Whitened float32 images, in the shape that they came in."""
        images = as_numbers(images, "images")
        rows = check_rows(flatten(images), len(self.mean), name="images")
        white = np.empty(rows.shape, np.float32)
        for start, chunk in zip(range(0, len(rows), _CHUNK), self._normalised(rows), strict=True):
            white[start : start + _CHUNK] = (chunk - self.mean).astype(np.float32) @ self.matrix
        return white.reshape(images.shape)

    def _normalised(self, rows: HostArray) -> Iterator[NDArray[np.float64]]:
        for start in range(0, len(rows), _CHUNK):
            chunk = rows[start : start + _CHUNK].astype(np.float64)
            chunk -= chunk.mean(axis=1, keepdims=True)
            lengths = np.linalg.norm(chunk, axis=1, keepdims=True)
            yield chunk * (self.norm / np.where(lengths > 1e-8, lengths, np.inf))  # flat stays 0
