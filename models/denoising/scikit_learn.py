"""A semi-supervised classifier and an imputer for scikit-learn. Only this module needs it."""

from collections.abc import Sequence
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from minigrad.arrays import HostArray
from minigrad.models.denoising.corruption import GaussianCorruption
from minigrad.models.denoising.dae import DAE
from minigrad.models.denoising.ladder import Ladder

RandomState = int | np.random.RandomState | None
_FLOATS = (np.float64, np.float32)


def _seed(state: RandomState) -> int | None:
    """Asked for None, scikit-learn would draw from NumPy's global generator."""
    return None if state is None else int(check_random_state(state).randint(2**31 - 1))


def _marked(y: HostArray) -> HostArray:
    """Where the label is −1, which an array of strings holds as text."""
    return np.isin(y.astype(str), ["-1", "-1.0"])


class LadderClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """`models.Ladder`, sized from the data. Labels are numbers or strings.

    −1 marks an unlabelled row, unless the only other label is 1: then those are the two classes.
    `hidden` lists the hidden layers' widths. The other arguments are those of `Ladder` and its
    `fit`, and None follows the data. The fitted network is `ladder_`.
    """

    def __init__(
        self,
        hidden: Sequence[int] | None = None,
        *,
        denoising: str | Sequence[float] | None = None,
        noise: float | None = None,
        epochs: int | None = None,
        batch_size: int = 100,
        lr: float | None = None,
        random_state: RandomState = None,
    ):
        self.hidden, self.denoising, self.noise = hidden, denoising, noise
        self.epochs, self.batch_size, self.lr = epochs, batch_size, lr
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Train a new network on all rows, labelled or not."""
        rows, names = validate_data(self, X, y, dtype=_FLOATS, ensure_min_samples=2)
        known = ~_marked(names)
        if set(names) == {-1, 1}:
            known[:] = True
        check_classification_targets(names[known])
        labels = np.full(len(rows), -1)
        classes, labels[known] = np.unique(names[known], return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y needs labels of 2 or more classes, but has {len(classes)} class")
        width = rows.shape[1]
        hidden = [min(max(2 * width, 64), 1000)] if self.hidden is None else self.hidden
        ladder = Ladder(
            [width, *hidden, len(classes)],
            denoising=self.denoising,
            noise=self.noise,
            seed=_seed(self.random_state),
            dtype=rows.dtype,
        )
        ladder.fit(rows, labels, epochs=self.epochs, batch_size=self.batch_size, lr=self.lr)
        self.ladder_, self.classes_ = ladder, classes
        return self

    def predict_proba(self, X: ArrayLike) -> HostArray:
        """The probability of each of `classes_`, for each row."""
        check_is_fitted(self, "ladder_")
        return self.ladder_.predict_proba(validate_data(self, X, dtype=_FLOATS, reset=False))

    def predict(self, X: ArrayLike) -> HostArray:
        """The most probable class of each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[best])

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy on the labelled rows, so that cross-validation can take unlabelled ones."""
        predicted, names = self.predict(X), np.ravel(y)
        known = ~_marked(names) | _marked(self.classes_).any()
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return float(accuracy_score(names[known], predicted[known], sample_weight=weights))


class DenoisingImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Fills each NaN with its mean given the rest of its row, by a `models.DAE`.

    Columns may have any units, and the training rows may have holes. The arguments are those of
    `DAE` and its `fit`, and None follows the data. The fitted network is `dae_`.
    """

    def __init__(
        self,
        n_hidden: int | None = None,
        *,
        epochs: int | None = None,
        batch_size: int = 100,
        lr: float | None = None,
        random_state: RandomState = None,
    ):
        self.n_hidden, self.epochs, self.batch_size = n_hidden, epochs, batch_size
        self.lr, self.random_state = lr, random_state

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Train a new network."""
        rows = validate_data(self, X, dtype=_FLOATS, ensure_all_finite="allow-nan")
        width = rows.shape[1]
        n_hidden = min(max(4 * width, 64), 1000) if self.n_hidden is None else self.n_hidden
        seed = _seed(self.random_state)
        dae = DAE(width, n_hidden, output="gaussian", seed=seed, dtype=rows.dtype)
        self.dae_ = dae.fit(rows, epochs=self.epochs, batch_size=self.batch_size, lr=self.lr)
        return self

    def transform(self, X: ArrayLike) -> HostArray:
        """A copy of `X` with its holes filled. A row's result does not depend on the other rows."""
        check_is_fitted(self, "dae_")
        rows: HostArray = validate_data(
            self, X, dtype=_FLOATS, ensure_all_finite="allow-nan", copy=True, reset=False
        )
        incomplete = np.flatnonzero(np.isnan(rows).any(axis=1))
        for start in range(0, len(incomplete), 1000):
            some = incomplete[start : start + 1000]
            rows[some] = self._filled(rows[some])
        return rows

    def _filled(self, rows: HostArray, steps: int = 80) -> HostArray:
        """Like `DAE.impute`, but every row meets the same noise, as a transformer must repeat."""
        dae, missing, rng = self.dae_, np.isnan(rows), np.random.default_rng(0)
        std = cast(GaussianCorruption, dae.corruption).std * dae.scaler.scale.numpy()
        x, total = np.where(missing, dae.scaler.mean.numpy(), rows), np.zeros(rows.shape)
        for step in range(steps):
            noise = std * rng.standard_normal((4, 1, len(std)))
            noisy = x + np.concatenate([noise, -noise])  # eight chains, whose noise sums to 0
            means = dae.reconstruct(noisy.reshape(-1, len(std))).reshape(noisy.shape)
            x = np.where(missing, means, rows)
            if step >= steps // 4:
                total += x.mean(axis=0)
        return np.where(missing, total / (steps - steps // 4), rows)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
