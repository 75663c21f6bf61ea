"""One step of each recurrent network (Berglund 2017, Eq. 2.37): the formulas and their modules.

Each `*_step` takes the input's part of the pre-activation, `a_x = x W_ihᵀ + b_ih`, the state's
part, `a_h = h W_hhᵀ + b_hh`, and the old state. It returns the new state as a list: [h] or [h, c].
"""

from typing import Any, ClassVar

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import Tensor, raw
from minigrad.core.creation import full, zeros
from minigrad.nn.linear import affine, fan_in_uniform
from minigrad.nn.module import Module
from minigrad.ops.special import relu, sigmoid


def rnn_step(a_x: Array, a_h: Array, h: Array, squash: Any, leak: Array) -> list[Array]:
    """h′ = tanh(a) or max(a, 0). A leaky unit keeps the share `leak` of its old value."""
    new = squash(a_x + a_h)
    return [new if leak is None else leak * h + (1 - leak) * new]


def gru_step(a_x: Array, a_h: Array, h: Array) -> list[Array]:
    """The reset gate r hides the old state from the proposal n. The gate z keeps the old state."""
    (r_x, z_x, n_x), (r_h, z_h, n_h) = _gates(a_x, 3), _gates(a_h, 3)
    r, z = sigmoid(r_x + r_h), sigmoid(z_x + z_h)
    n = np.tanh(n_x + r * n_h)
    return [z * h + (1 - z) * n]


def lstm_step(a_x: Array, a_h: Array, c: Array) -> list[Array]:
    """The memory c loops on itself. Gates say what it forgets (f), takes in (i) and shows (o)."""
    i, f, g, o = _gates(a_x + a_h, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return [sigmoid(o) * np.tanh(c), c]


def _gates(a: Array, count: int) -> list[Array]:
    size = a.shape[-1] // count
    return [a[..., k * size : (k + 1) * size] for k in range(count)]


def step(kind: str, a_x: Array, a_h: Array, state: list[Array], leak: Array = None) -> list[Array]:
    """The next state of a cell of that kind: "tanh", "relu", "gru" or "lstm"."""
    if kind == "lstm":
        return lstm_step(a_x, a_h, state[1])
    if kind == "gru":
        return gru_step(a_x, a_h, state[0])
    return rnn_step(a_x, a_h, state[0], np.tanh if kind == "tanh" else relu, leak)


class Recurrent(Module):
    """What the cells and the layers share: their weights, and the checks of input and state."""

    _n_gates: ClassVar[int] = 1
    _kind: str
    leak: Tensor | None = None

    def __init__(self, input_size: int, hidden_size: int, bias: bool):
        if input_size < 1 or hidden_size < 1:
            raise ValueError(f"sizes must be at least 1, got {input_size} and {hidden_size}")
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

    def _add_weights(self, suffix: str, n_inputs: int, device: str | None, dtype: Any) -> None:
        """Uniform in ±1/√hidden_size, with the gates stacked along the first axis."""
        rows = self._n_gates * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, n_inputs),
            "weight_hh": (rows, self.hidden_size),
        }
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        for name, shape in shapes.items():
            setattr(self, name + suffix, fan_in_uniform(shape, self.hidden_size, dtype, device))

    def _weights(self, suffix: str = "") -> list[Any]:
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        return [getattr(self, name + suffix, None) for name in names]

    def _set_units(self, nonlinearity: str, leak: Any, device: str | None, dtype: Any) -> None:
        """The two choices that only the plain RNN has."""
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f'nonlinearity must be "tanh" or "relu", not {nonlinearity!r}')
        self.nonlinearity = self._kind = nonlinearity
        if leak is not None:
            shares = devices.asarray(raw(leak), "cpu", dtype)
            in_range = ((shares >= 0) & (shares < 1)).all()
            if shares.shape not in ((), (self.hidden_size,)) or not in_range:
                raise ValueError(f"leak must be one number in [0, 1), or {self.hidden_size} such")
            self.leak = full(self.hidden_size, 0, dtype, device)
            self.leak.edit()[...] = devices.asarray(shares, device)

    def _checked_input(self, x: Any, layout: str) -> Array:
        """`x` as a tensor with the axes that `layout` names, of which the batch is optional."""
        x, n_axes = self.as_input(x), layout.count(",") + 2
        if x.ndim not in (n_axes - 1, n_axes) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{type(self).__name__} expects shape ({layout}, {self.input_size}), "
                f"with or without the batch axis, but got {x.shape}"
            )
        return x

    def _checked_state(self, hx: Any, shape: tuple[int, ...], x: Array) -> list[Array]:
        """The caller's state as the list [h] or [h, c]. None means zeros."""
        paired = self._kind == "lstm"
        if hx is None:
            return [zeros(shape, x.dtype, x.device)] * (1 + paired)
        if paired and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError(f"the state of {type(self).__name__} is a pair (h, c)")
        state = [self.as_input(part) for part in (hx if paired else [hx])]
        for part in state:
            if part.shape != shape:
                raise ValueError(f"the state must have shape {shape}, but has {part.shape}")
        return state


class _Cell(Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = np.float32,
    ):
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)

    def forward(self, input: Any, hx: Any = None) -> Array:
        """The next state, given an input of shape (batch, input_size) and the last state."""
        x = self._checked_input(input, "batch")
        state = self._checked_state(hx, (*x.shape[:-1], self.hidden_size), x)
        w_ih, w_hh, b_ih, b_hh = self._weights()
        a_x, a_h = affine(x, w_ih, b_ih), affine(state[0], w_hh, b_hh)
        state = step(self._kind, a_x, a_h, state, self.leak)
        return tuple(state) if self._kind == "lstm" else state[0]


class RNNCell(_Cell):
    """One step of `RNN`: `h = cell(x, h)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | None = None,
        dtype: Any = np.float32,
        *,
        leak: Any = None,
    ):
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self._set_units(nonlinearity, leak, device, dtype)


class GRUCell(_Cell):
    """One step of `GRU`: `h = cell(x, h)`."""

    _n_gates, _kind = 3, "gru"


class LSTMCell(_Cell):
    """One step of `LSTM`: `h, c = cell(x, (h, c))`."""

    _n_gates, _kind = 4, "lstm"
