"""The functions of `scipy.special` other than ufuncs, whose rules are in ops/scipy_ufuncs.py."""

import functools
import math
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, Axes
from minigrad.arrays.devices import module_of
from minigrad.core import raw
from minigrad.ops import special
from minigrad.ops.helpers import arrays, nan_where
from minigrad.ops.reductions import without_axes
from minigrad.scipy.forwarding import from_scipy

__all__ = ["log_softmax", "logsumexp", "multigammaln", "polygamma", "softmax"]
__getattr__ = functools.partial(from_scipy, "special")


def logsumexp(
    a: ArrayLike,
    axis: Axes = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """log Σ b·eᵃ along `axis`. With `return_sign`, return log |Σ b·eᵃ| and the sum's sign."""
    if b is None and not return_sign:
        return special.logsumexp(np.atleast_1d(arrays(a)[0]), axis, keepdims)
    a, b = np.broadcast_arrays(*map(np.atleast_1d, arrays(a, 1 if b is None else b)))
    a = a.astype(np.result_type(a.dtype, b.dtype, 1.0))
    counted = np.where(b == 0, -np.inf, raw(a))  # a term of weight 0 must not set the scale
    top = counted.max(axis=axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    with np.errstate(all="ignore"):
        terms = np.exp(a - top)
        total = np.where((b == 0) & ~np.isfinite(terms), 0, b * terms).sum(axis, keepdims=True)
        out = without_axes(top + np.log(abs(total) if return_sign else total), axis, keepdims)
    return (out, without_axes(np.sign(total), axis, keepdims)) if return_sign else out


def softmax(x: ArrayLike, axis: Axes = None) -> Array:
    """eˣ / Σ eˣ, by default over all entries."""
    return special.softmax(*arrays(x), axis)


def log_softmax(x: ArrayLike, axis: Axes = None) -> Array:
    """x − log Σ eˣ, by default over all entries."""
    return special.log_softmax(*arrays(x), axis)


def polygamma(n: ArrayLike, x: ArrayLike) -> Array:
    """The n-th derivative of the digamma function, (−1)ⁿ⁺¹·n!·ζ(n + 1, x)."""
    from scipy.special import gamma, psi

    from minigrad.ops.scipy_ufuncs import hurwitz_zeta

    n, x = arrays(raw(n), x)
    order = np.maximum(n, 1) + 1.0
    return cast(
        Array, np.where(n == 0, psi(x), (-1) ** order * gamma(order) * hurwitz_zeta(x, order))
    )


def multigammaln(a: ArrayLike, d: int) -> Array:
    """The log of the multivariate gamma function of dimension d. NaN unless a > (d − 1) / 2."""
    from scipy.special import gammaln

    (a,) = arrays(a)
    terms = gammaln(a[..., None] - module_of(a).arange(d) / 2)
    return nan_where(a <= (d - 1) / 2, terms.sum(axis=-1) + d * (d - 1) / 4 * math.log(math.pi))
