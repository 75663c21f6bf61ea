"""A semi-supervised classifier and an imputer as scikit-learn estimators. Needs scikit-learn."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, assert_all_finite, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from minigrad.arrays import HostArray
from minigrad.data.checks import is_real
from minigrad.data.columns import Columns, encode_labels, holes_of
from minigrad.models.denoising.corruption import GaussianCorruption
from minigrad.models.denoising.gsn_fitting import DAE
from minigrad.models.denoising.ladder_fitting import Ladder
from minigrad.models.model import FitOptions

if TYPE_CHECKING:
    from pandas import DataFrame

RandomState = int | np.random.RandomState | None
_FLOATS = (np.float64, np.float32)


def _seed(state: RandomState) -> int | None:
    """A model's seed from `random_state`. None stays None, to leave NumPy's global state alone."""
    return None if state is None else int(check_random_state(state).randint(2**31 - 1))


class LadderClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """`models.Ladder`, sized from the data. Labels are numbers or strings.

    A missing or blank label marks an unlabelled row. So does −1, unless the only other label is 1:
    then those are the two classes.

    `hidden` lists the hidden layers' widths. The other arguments are those of `Ladder` and its
    `fit`; None chooses a value from the data. The fitted network is `ladder_`.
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
        progress: bool = False,
        random_state: RandomState = None,
    ):
        self.hidden, self.denoising, self.noise = hidden, denoising, noise
        self.epochs, self.batch_size, self.lr = epochs, batch_size, lr
        self.progress, self.random_state = progress, random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Train a new network on all rows, labelled or not."""
        if y is None:
            raise ValueError("LadderClassifier requires y to be passed, but the target y is None")
        labels, classes = encode_labels(y)
        rows, labels = validate_data(self, X, labels, dtype=_FLOATS, ensure_min_samples=2)
        assert_all_finite(classes, input_name="y")
        check_classification_targets(classes[labels[labels >= 0]])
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
        options: FitOptions = {"epochs": self.epochs, "batch_size": self.batch_size, "lr": self.lr}
        options["progress"] = self.progress
        ladder.fit(rows, labels, **options)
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
        # Encode the fitted classes along with y: they decide whether −1 is a class or no label.
        names = np.concatenate([self.classes_, np.asarray(y, object).ravel()], dtype=object)
        labels, classes = encode_labels(names)
        labels = labels[len(self.classes_) :]
        known = labels >= 0
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        predicted = self.predict(X)[known]
        return float(accuracy_score(classes[labels[known]], predicted, sample_weight=weights))


class DenoisingImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Fills each missing value with its mean given the rest of its row, by a `models.DAE`.

    Columns may have any units, and the training rows may have missing values. The arguments are
    those of `DAE` and its `fit`; None chooses a value from the data. The fitted network is `dae_`.

    A pandas frame may also have text, categories, dates and nullable numbers. It comes back as a
    frame of the same dtypes, with the likeliest category or a whole number where one is needed.
    Dates, identifiers and empty columns pass through unfilled, and `columns_.unused` names them.
    As elsewhere in scikit-learn, a frame of plain numbers gives an array, unless `set_output` asks
    for a frame.
    """

    def __init__(
        self,
        n_hidden: int | None = None,
        *,
        epochs: int | None = None,
        batch_size: int = 100,
        lr: float | None = None,
        progress: bool = False,
        random_state: RandomState = None,
    ):
        self.n_hidden, self.epochs, self.batch_size = n_hidden, epochs, batch_size
        self.lr, self.progress, self.random_state = lr, progress, random_state

    def fit(self, X: Any, y: object = None) -> Self:
        """Train a new network on `X`, of shape (rows, columns). `y` is ignored."""
        self.columns_ = Columns(X) if _is_frame(X) else None
        if self.columns_ is not None:
            # Do not round a float column's guesses, even if it holds only whole numbers.
            whole = self.columns_.whole.items()
            self.columns_.whole = {name: ends for name, ends in whole if X[name].dtype.kind != "f"}
            # Such a frame comes back as an array, where the remaining NaN would go unnoticed.
            if self.columns_.unused and _has_numpy_numbers(X):
                raise ValueError(f"columns {list(self.columns_.unused)} are empty: leave them out")
        rows = self._rows(X, reset=True)
        width = rows.shape[1]
        n_hidden = min(max(4 * width, 64), 1000) if self.n_hidden is None else self.n_hidden
        seed = _seed(self.random_state)
        dae = DAE(width, n_hidden, output="gaussian", seed=seed, dtype=rows.dtype)
        self.dae_ = dae.fit(
            rows, epochs=self.epochs, batch_size=self.batch_size, lr=self.lr, progress=self.progress
        )
        return self

    def transform(self, X: Any) -> Any:
        """A copy of `X` with missing values filled. No row's result depends on other rows."""
        check_is_fitted(self, "dae_")
        given = None
        if self.columns_ is not None and not _is_frame(X):  # an array with the frame's columns
            given = dict(zip(self.columns_.names, self._rows(X, reset=False).T, strict=True))
            rows = self.columns_.encode(given)
        else:
            rows = self._rows(X, reset=False).copy()
        incomplete = np.flatnonzero(np.isnan(rows).any(axis=1))
        for start in range(0, len(incomplete), 1000):
            some = incomplete[start : start + 1000]
            rows[some] = self._filled(rows[some])
        if self.columns_ is None:
            return rows
        if given is not None:
            filled = np.column_stack(list(self.columns_.fill(given, rows).values()))
            return filled.astype(np.result_type(*given.values()))
        frame = _with_holes_filled(X, self.columns_.fill(X, rows))
        asked = getattr(self, "_sklearn_output_config", {}).get("transform")
        if _has_numpy_numbers(X) and (asked or get_config()["transform_output"]) == "default":
            return frame.to_numpy(np.result_type(np.float32, *X.dtypes))
        return frame

    def _rows(self, X: Any, reset: bool) -> HostArray:
        """Encode `X` as numbers. Record its column names and count if `reset`, else check them."""
        if self.columns_ is not None and _is_frame(X):
            return self.columns_.encode(validate_data(self, X, reset=reset, skip_check_array=True))
        if self.columns_ is not None and not _all_numeric(self.columns_):
            raise ValueError("the imputer was fitted on a frame with more than numbers: pass one")
        rows: HostArray = validate_data(
            self, X, dtype=_FLOATS, ensure_all_finite="allow-nan", reset=reset
        )
        return rows

    def _filled(self, rows: HostArray, steps: int = 80) -> HostArray:
        """Return `rows` with each NaN replaced by an estimate of its conditional mean.

        This is like `DAE.impute`, but the chain passes on means, not samples, and all rows get the
        same fixed noise. scikit-learn requires a row's result to be the same in any call.
        """
        dae, missing, rng = self.dae_, np.isnan(rows), np.random.default_rng(0)
        std = cast(GaussianCorruption, dae.corruption).std * dae.scaler.scale.numpy()
        x, total = np.where(missing, dae.scaler.mean.numpy(), rows), np.zeros(rows.shape)
        for step in range(steps):
            noise = std * rng.standard_normal((4, 1, len(std)))
            noisy = x + np.concatenate([noise, -noise])  # eight chains, in antithetic pairs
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


def _is_frame(X: object) -> bool:
    """Whether `X` looks like a pandas frame. Checking so avoids importing pandas."""
    return hasattr(X, "iloc") and hasattr(X, "columns")


def _all_numeric(columns: Columns) -> bool:
    """Whether the model uses every column, and each holds numbers or booleans."""
    values = (value for values in columns.categories.values() for value in values)
    return not columns.unused and all(map(is_real, values))


def _has_numpy_numbers(frame: "DataFrame") -> bool:
    """Whether every column has a NumPy dtype of booleans, integers or floats."""
    return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes)


def _with_holes_filled(frame: "DataFrame", filled: Mapping[Hashable, HostArray]) -> "DataFrame":
    """A copy of `frame` with its missing cells taken from `filled`, which maps names to columns.

    The other cells are not written, so they keep their exact values.
    """
    result = frame.copy()
    for name, cells in filled.items():
        column, holes = frame[name].copy(), holes_of(np.asarray(frame[name]))
        guesses = cells[holes]
        if column.dtype == "category":  # this frame may lack some of the fitted categories
            new = [value for value in dict.fromkeys(guesses) if value not in column.cat.categories]
            column = column.cat.add_categories(new) if new else column
        elif column.dtype.kind in "iu":
            guesses = guesses.astype(float).round()
        elif column.dtype.kind == "f":  # pandas also gives floats to an all-missing text column
            is_text = any(isinstance(guess, str) for guess in guesses)
            column = column.astype(object) if is_text else column
            guesses = guesses if is_text else guesses.astype(f"f{column.dtype.itemsize}")
        if holes.any():
            column.iloc[np.flatnonzero(holes)] = guesses.tolist()
            result[name] = column
    return result
