"""A replacement for scikit-learn's `BernoulliRBM`. Only this module needs scikit-learn."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from minigrad.arrays import HostArray
from minigrad.models.energy.rbm_fitting import RBM


class BernoulliRBM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """An RBM with scikit-learn's arguments, methods and fitted attributes, built on `models.RBM`.

    `method`, `k` and `gradient` are those of `RBM.fit`. The fitted `models.RBM` is `rbm_`, which
    also gives the likelihood and samples. Sparse input is made dense. Values outside [0, 1], which
    a scaler can give on new data, are clipped with a warning.

    scikit-learn's attribute `h_samples_` is not provided.
    """

    def __init__(
        self,
        n_components: int = 256,
        *,
        learning_rate: float | None = 0.1,
        batch_size: int = 10,
        n_iter: int = 10,
        verbose: int = 0,
        random_state: Any = None,
        method: str = "hopping",
        k: int = 1,
        gradient: str = "centred",
    ):
        self.n_components, self.learning_rate = n_components, learning_rate
        self.batch_size, self.n_iter, self.verbose = batch_size, n_iter, verbose
        self.random_state, self.method, self.k, self.gradient = random_state, method, k, gradient

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train a new RBM for `n_iter` epochs, with a learning rate that falls to 0."""
        return self._fit(X, reset=True, epochs=self.n_iter, progress=bool(self.verbose))

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Train for one more epoch, on `X` alone, at a constant learning rate."""
        return self._fit(X, reset=not hasattr(self, "rbm_"), epochs=1, schedule=None)

    def _fit(self, X: Any, reset: bool, **options: Any) -> Self:
        """Train a new RBM if `reset`, or else the present one, and set the fitted attributes."""
        X = self._rows(X, reset)
        if reset:
            # None stays None: `check_random_state` would draw from NumPy's global generator.
            state = self.random_state
            seed = None if state is None else int(check_random_state(state).randint(2**31 - 1))
            rbm = RBM(X.shape[1], self.n_components, seed=seed, dtype=X.dtype)
        self.rbm_: RBM = (rbm if reset else self.rbm_).fit(
            X,
            batch_size=self.batch_size,
            lr=self.learning_rate,
            method=self.method,
            k=self.k,
            gradient=self.gradient,
            **options,
        )
        self.components_ = self.rbm_.weight.numpy().T
        self.intercept_visible_ = self.rbm_.visible_bias.numpy()
        self.intercept_hidden_ = self.rbm_.hidden_bias.numpy()
        self._n_features_out = self.rbm_.n_hidden
        return self

    def _rows(self, X: Any, reset: bool = False) -> HostArray:
        """Validate `X` as scikit-learn does, and return it as a dense array clipped to [0, 1]."""
        if not reset:
            check_is_fitted(self, "rbm_")
        X = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=(np.float64, np.float32))
        rows: HostArray = X.toarray() if hasattr(X, "toarray") else X
        if rows.min() < 0 or rows.max() > 1:
            message = f"X runs from {X.min():.3g} to {X.max():.3g}, and was clipped to [0, 1]"
            warnings.warn(message, stacklevel=3)
            return rows.clip(0, 1)
        return rows

    def transform(self, X: Any) -> HostArray:
        """P(h = 1 | v) for each row, of shape (rows, n_components)."""
        X = self._rows(X)
        return self.rbm_.transform(X)

    def score_samples(self, X: Any) -> HostArray:
        """The log pseudo-likelihood of each row. It is exact, where scikit-learn's is random."""
        X = self._rows(X)
        return self.rbm_.pseudo_log_likelihood(X)

    def gibbs(self, v: Any) -> HostArray:
        """Take one Gibbs step from a row or from each of several. Returns booleans in v's shape."""
        rows = self._rows(v if np.ndim(v) == 2 else np.reshape(v, (1, -1)))
        return self.rbm_.sample(len(rows), steps=1, start=rows).reshape(np.shape(v)) > 0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
