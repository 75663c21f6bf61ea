"""Initialisers, with PyTorch's names. Each fills a tensor in place and returns it.

Random numbers come from the current generator. Weights have shape (out, in, *kernel).
"""

import math
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from minigrad import random
from minigrad.arrays import devices
from minigrad.core import Tensor, raw

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "sparse_",
    "spectral_radius_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

AnyTensor = TypeVar("AnyTensor", bound=Tensor)


def _fill(tensor: AnyTensor, values: ArrayLike) -> AnyTensor:
    tensor.edit()[...] = devices.asarray(values, tensor.device, tensor.dtype)
    return tensor


def constant_(tensor: AnyTensor, val: float) -> AnyTensor:
    """Fill with `val`."""
    return _fill(tensor, val)


def zeros_(tensor: AnyTensor) -> AnyTensor:
    """Fill with 0."""
    return _fill(tensor, 0)


def ones_(tensor: AnyTensor) -> AnyTensor:
    """Fill with 1."""
    return _fill(tensor, 1)


def eye_(tensor: AnyTensor) -> AnyTensor:
    """Fill a matrix with ones on its diagonal and zeros elsewhere. It need not be square."""
    return _fill(tensor, np.eye(*_matrix_shape(tensor)))


def uniform_(tensor: AnyTensor, a: float = 0.0, b: float = 1.0) -> AnyTensor:
    """Uniform between `a` and `b`."""
    return _fill(tensor, a + (b - a) * random.current().uniform_like(tensor))


def normal_(tensor: AnyTensor, mean: float = 0.0, std: float = 1.0) -> AnyTensor:
    """Normal with this mean and standard deviation."""
    return _fill(tensor, mean + std * random.current().normal_like(tensor))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's scale that makes up for how much a nonlinearity shrinks its input.

    `param` is the slope of a leaky ReLU.
    """
    slope = 0.01 if param is None else param
    gains = dict.fromkeys(["linear", "conv1d", "conv2d", "conv_transpose2d", "sigmoid"], 1.0)
    gains |= {"tanh": 5 / 3, "relu": math.sqrt(2), "leaky_relu": math.sqrt(2 / (1 + slope**2))}
    if nonlinearity not in gains:
        raise ValueError(f"unknown nonlinearity {nonlinearity!r}: use one of {', '.join(gains)}")
    return gains[nonlinearity]


def _fans(tensor: Tensor) -> tuple[int, int]:
    """Return (fan_in, fan_out): how many inputs feed one output, and outputs one input feeds."""
    if tensor.ndim < 2:
        raise ValueError(f"this initialiser needs at least 2 axes, got shape {tensor.shape}")
    n_out, n_in, *kernel = tensor.shape
    return max(n_in * math.prod(kernel), 1), max(n_out * math.prod(kernel), 1)


def _matrix_shape(tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim != 2:
        raise ValueError(f"this initialiser needs a matrix, got shape {tensor.shape}")
    return tensor.shape[0], tensor.shape[1]


def _uniform_with_std(tensor: AnyTensor, std: float) -> AnyTensor:
    """Uniform around 0 with standard deviation `std`, which is the interval ±√3·std."""
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)


def xavier_uniform_(tensor: AnyTensor, gain: float = 1.0) -> AnyTensor:
    """Uniform with variance 2·gain² / (fan_in + fan_out) (Glorot and Bengio 2010)."""
    return _uniform_with_std(tensor, gain * math.sqrt(2 / sum(_fans(tensor))))


def xavier_normal_(tensor: AnyTensor, gain: float = 1.0) -> AnyTensor:
    """Normal with the variance of `xavier_uniform_`."""
    return normal_(tensor, std=gain * math.sqrt(2 / sum(_fans(tensor))))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    """gain / √fan, where `mode` chooses the fan-in or the fan-out."""
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f'mode must be "fan_in" or "fan_out", got {mode!r}')
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(tensor)[mode == "fan_out"])


def kaiming_uniform_(
    tensor: AnyTensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> AnyTensor:
    """Uniform with variance gain² / fan (He et al. 2015). `a` is the leaky ReLU's slope."""
    return _uniform_with_std(tensor, _kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_normal_(
    tensor: AnyTensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> AnyTensor:
    """Normal with the variance of `kaiming_uniform_`."""
    return normal_(tensor, std=_kaiming_std(tensor, a, mode, nonlinearity))


def orthogonal_(tensor: AnyTensor, gain: float = 1.0) -> AnyTensor:
    """`gain` times a random matrix with orthonormal rows, or columns if it is tall."""
    rows, columns = len(tensor), _fans(tensor)[0]
    shape = max(rows, columns), min(rows, columns)
    q, r = np.linalg.qr(random.current().normal(shape, np.float64, "cpu"))
    q *= np.sign(np.diag(r))  # QR's choice of signs would favour some rotations over others
    return _fill(tensor, gain * (q if rows >= columns else q.T).reshape(tensor.shape))


def sparse_(tensor: AnyTensor, sparsity: float, std: float = 0.01) -> AnyTensor:
    """Normal, with the fraction `sparsity` of each column set to 0 (Martens 2010).

    For a fixed number of inputs to each unit of a `Linear`, pass its `weight.T`.
    """
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparsity must lie in [0, 1], got {sparsity}")
    rows, _ = _matrix_shape(tensor)
    ranks = np.argsort(random.current().uniform_like(tensor), axis=0)
    return _fill(tensor, raw(normal_(tensor, std=std)) * (ranks >= math.ceil(sparsity * rows)))


def spectral_radius_(tensor: AnyTensor, radius: float = 1.0) -> AnyTensor:
    """Rescale a square matrix so that its largest eigenvalue has magnitude `radius`.

    A recurrent matrix with a radius near 1 neither forgets its state at once nor blows it up.
    """
    rows, columns = _matrix_shape(tensor)
    if rows != columns:
        raise ValueError(f"a spectral radius needs a square matrix, got shape {tensor.shape}")
    values = tensor.numpy().astype(np.float64)
    largest = np.abs(np.linalg.eigvals(values)).max()
    if largest == 0:
        raise ValueError("every eigenvalue is 0: fill the matrix first, for example with normal_")
    return _fill(tensor, values * (radius / largest))
