"""The two unit-wise parts of a Ladder network's decoder: its denoising function and its cost.

Arrays are (rows, units) or (rows, channels, height, width). A channel counts as one unit.
"""

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad import nn
from minigrad.arrays.types import Array, Function, Raw

EPS = 1e-10  # added to every variance, as in the Ladder's original code


def batch_axes(x: Array) -> tuple[int, ...]:
    """The axes over which one unit's values lie: all but the second."""
    return (0, *range(2, x.ndim))


def per_unit(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a parameter with one entry for each unit of a layer of that shape."""
    return (shape[0], *[1] * (len(shape) - 1))


def _unit_dots(a: Raw, b: Raw) -> Raw:
    """Σ a·b for each unit, without an array of the products."""
    dots: Raw = np.einsum("ru,ru->u" if a.ndim == 2 else "ruhw,ruhw->u", a, b)
    return dots.reshape(per_unit(a.shape[1:]))


def _unit_sums(a: Raw) -> Raw:
    sums: Raw = a.sum(axis=batch_axes(a))
    return sums.reshape(per_unit(a.shape[1:]))


@mg.fused
def expressive(u: Array, a: Array) -> Array:
    """a₁·σ(a₂u + a₃) + a₄u + a₅, with five coefficients for each unit."""
    return a[0] * mg.sigmoid(a[1] * u + a[2]) + a[3] * u + a[4]


@expressive.fast
def _(u: Raw, a: Raw) -> tuple[Raw, Function]:
    # σ(x) = ½ + ½·tanh(x/2). The halves go into the coefficients, which are few.
    t = u * (a[1] / 2)
    t += a[2] / 2
    np.tanh(t, out=t)
    out = t * (a[0] / 2)
    out += u * a[3]
    out += a[4] + a[0] / 2

    def backward(g: Raw, wanted: object) -> tuple[Raw, Raw]:
        inner = t * t
        np.subtract(1, inner, out=inner)
        inner *= g  # times a₁/4, this is the gradient of the sigmoid's argument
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


class Combinator(nn.Module):
    """The denoising function ẑ = (z̃ − μ)·υ + μ of Berglund (2017), Eq. 2.25.

    It is optimal for a Gaussian z. The mean μ and the weight υ are `expressive` functions of u, the
    signal from the layer above, so z need only be Gaussian given that layer. ẑ starts at 0.
    `bounded` passes υ through a sigmoid.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        bounded: bool = False,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        self.bounded = bounded
        self.mean = nn.Parameter(mg.zeros((5, *per_unit(shape)), dtype, device))
        self.weight = nn.Parameter(mg.zeros((5, *per_unit(shape)), dtype, device))
        self.mean.edit()[1] = self.weight.edit()[1] = 1

    def forward(self, noisy: Array, u: Array) -> Array:
        mean, weight = expressive(u, self.mean), expressive(u, self.weight)
        return (noisy - mean) * (mg.sigmoid(weight) if self.bounded else weight) + mean


@mg.fused
def denoising_cost(denoised: Array, clean: Array) -> Array:
    """The mean of (ẑ_BN − z)², where `clean` is the clean layer before batch normalisation.

    z = (clean − m)/s with the batch's mean m and deviation s, and ẑ_BN = (ẑ − m)/s is put on the
    same scale, so m cancels. The gradient also flows into `clean`, and through s.

    Some ports divide ẑ by the variance, in error.
    """
    variance = clean.var(axis=batch_axes(clean), keepdims=True)
    return ((denoised - clean) ** 2 / (variance + EPS)).mean()


@denoising_cost.fast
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
