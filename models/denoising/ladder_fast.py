"""Hand-written forward and backward passes for two functions of ladder.py, with fewer temporaries.

Importing this module registers them. Each takes plain arrays, and returns the result and a function
that maps g, the gradient for the result, to the gradients for the two arguments. Layers are
(rows, units) or (rows, channels, height, width), where a channel counts as one unit.
"""

import numpy as np

from minigrad.arrays.types import Function, Raw
from minigrad.models.denoising.ladder import EPS, batch_axes, expressive, normalized_error, per_unit


def _unit_dots(a: Raw, b: Raw) -> Raw:
    """Σ a·b over the batch for each unit, without allocating the array of products."""
    dots: Raw = np.einsum("ru,ru->u" if a.ndim == 2 else "ruhw,ruhw->u", a, b)
    return dots.reshape(per_unit(a.shape[1:]))


def _unit_sums(a: Raw) -> Raw:
    """Σ a over the batch for each unit, in a shape that broadcasts against `a`."""
    sums: Raw = a.sum(axis=batch_axes(a))
    return sums.reshape(per_unit(a.shape[1:]))


@expressive.fast
def _(u: Raw, a: Raw) -> tuple[Raw, Function]:
    # σ(x) = ½ + ½·tanh(x/2). The halves are folded into the coefficients, the smaller arrays.
    t = u * (a[1] / 2)
    t += a[2] / 2
    np.tanh(t, out=t)
    out = t * (a[0] / 2)
    out += u * a[3]
    out += a[4] + a[0] / 2

    def backward(g: Raw, wanted: object) -> tuple[Raw, Raw]:
        inner = t * t
        np.subtract(1, inner, out=inner)
        inner *= g  # times a[0]/4, this is the gradient for the sigmoid's argument
        scale, total = a[0] / 4, _unit_sums(g)
        for_a = [
            (_unit_dots(g, t) + total) / 2,
            scale * _unit_dots(inner, u),
            scale * _unit_sums(inner),
            _unit_dots(g, u),
            total,
        ]
        inner *= scale * a[1]
        inner += g * a[3]
        return inner, np.stack(for_a)

    return out, backward


@normalized_error.fast
def _(denoised: Raw, clean: Raw) -> tuple[Raw, Function]:
    count = clean.size // clean.shape[1]
    error, centred = denoised - clean, clean - _unit_sums(clean) / count
    precision = 1 / (_unit_dots(centred, centred) / count + EPS)
    costs = _unit_dots(error, error) * precision

    def backward(g: Raw, wanted: object) -> tuple[Raw, Raw]:
        scale = g * (2 / clean.size) * precision
        for_denoised, for_clean = error * scale, centred * (scale * costs / -count)
        for_clean -= for_denoised
        return for_denoised, for_clean

    return costs.sum() / clean.size, backward
