"""One step of each recurrent network (Berglund 2017, Eq. 2.37): the formulas and their modules."""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import Array, devices
from minigrad.core import Tensor, raw
from minigrad.nn.linear import affine, fan_in_uniform
from minigrad.nn.module import Module
from minigrad.ops.creation import tensor, zeros
from minigrad.ops.special import relu, sigmoid

State = TypeVar("State", bound=Tensor | tuple[Tensor, Tensor])  # h, or the LSTM's (h, c)
_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def step(
    kind: str, a_x: Array, a_h: Array, state: Sequence[Array], leak: Array | None
) -> list[Array]:
    """The next state, [h] or [h, c], of a cell of that kind: "tanh", "relu", "gru" or "lstm".

    The pre-activations come in two parts: a_x = x W_ihᵀ + b_ih, and a_h = h W_hhᵀ + b_hh.
    """
    if kind == "lstm":
        # The memory c loops on itself. Gates say what it forgets (f), takes in (i) and shows (o).
        i, f, g, o = np.split(a_x + a_h, 4, axis=-1)
        c = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
        return [sigmoid(o) * np.tanh(c), c]
    if kind == "gru":
        # The reset gate r hides the old state from the proposal n. The gate z keeps the old state.
        (r_x, z_x, n_x), (r_h, z_h, n_h) = np.split(a_x, 3, axis=-1), np.split(a_h, 3, axis=-1)
        r, z = sigmoid(r_x + r_h), sigmoid(z_x + z_h)
        n = np.tanh(n_x + r * n_h)
        return [z * state[0] + (1 - z) * n]
    # A leaky unit keeps the share `leak` of its old value.
    h = np.tanh(a_x + a_h) if kind == "tanh" else relu(a_x + a_h)
    return [h if leak is None else leak * state[0] + (1 - leak) * h]


class Recurrent(Module, Generic[State]):
    """What the cells and the layers share: their weights, and the checks of input and state."""

    _n_gates: ClassVar[int] = 1
    _kind: str
    leak: Tensor | None = None
    _setting_buffers = ("leak",)

    def __init__(self, input_size: int, hidden_size: int, bias: bool):
        if input_size < 1 or hidden_size < 1:
            raise ValueError(f"sizes must be at least 1, got {input_size} and {hidden_size}")
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

    def _add_weights(
        self, suffix: str, n_inputs: int, device: str | None, dtype: DTypeLike
    ) -> None:
        """Uniform in ±1/√hidden_size, with the gates stacked along the first axis."""
        rows = self._n_gates * self.hidden_size
        shapes = (rows, n_inputs), (rows, self.hidden_size), (rows,), (rows,)
        for name, shape in zip(_WEIGHTS if self.bias else _WEIGHTS[:2], shapes, strict=False):
            setattr(self, name + suffix, fan_in_uniform(shape, self.hidden_size, dtype, device))

    def _weights(self, suffix: str = "") -> list[Tensor]:
        """W_ih, W_hh, b_ih and b_hh. Without `bias`, the last two are zeros."""
        found = [getattr(self, name + suffix) for name in (_WEIGHTS if self.bias else _WEIGHTS[:2])]
        return found if self.bias else found + [zeros(len(w := found[0]), w.dtype, w.device)] * 2

    def _set_units(
        self, nonlinearity: str, leak: ArrayLike | None, device: str | None, dtype: DTypeLike
    ) -> None:
        """The two choices that only the plain RNN has."""
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f'nonlinearity must be "tanh" or "relu", not {nonlinearity!r}')
        self.nonlinearity = self._kind = nonlinearity
        if leak is not None:
            shares = devices.asarray(raw(leak), "cpu", dtype)
            in_range = ((shares >= 0) & (shares < 1)).all()
            if shares.shape not in ((), (self.hidden_size,)) or not in_range:
                raise ValueError(f"leak must be one number in [0, 1), or {self.hidden_size} such")
            self.leak = tensor(np.broadcast_to(shares, self.hidden_size), device=device)

    def _checked_input(self, x: ArrayLike, layout: str) -> Tensor:
        """`x` as a tensor with the axes that `layout` names, of which the batch is optional."""
        x, n_axes = self.as_input(x), layout.count(",") + 2
        if x.ndim not in (n_axes - 1, n_axes) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{type(self).__name__} expects shape ({layout}, {self.input_size}), "
                f"with or without the batch axis, but got {x.shape}"
            )
        return x

    def _checked_state(self, hx: Any, shape: tuple[int, ...], x: Tensor) -> list[Tensor]:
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

    def _as_state(self, parts: Sequence[Array]) -> State:
        return cast(State, tuple(parts) if self._kind == "lstm" else parts[0])


class _Cell(Recurrent[State]):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)

    def forward(self, input: ArrayLike, hx: State | ArrayLike | None = None) -> State:
        """The next state, given an input of shape (batch, input_size) and the last state."""
        x = self._checked_input(input, "batch")
        state = self._checked_state(hx, (*x.shape[:-1], self.hidden_size), x)
        w_ih, w_hh, b_ih, b_hh = self._weights()
        a_x, a_h = affine(x, w_ih, b_ih), affine(state[0], w_hh, b_hh)
        return self._as_state(step(self._kind, a_x, a_h, state, self.leak))


class RNNCell(_Cell[Tensor]):
    """One step of `RNN`: `h = cell(x, h)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | None = None,
        dtype: DTypeLike = np.float32,
        *,
        leak: ArrayLike | None = None,
    ):
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self._set_units(nonlinearity, leak, device, dtype)


class GRUCell(_Cell[Tensor]):
    """One step of `GRU`: `h = cell(x, h)`."""

    _n_gates, _kind = 3, "gru"


class LSTMCell(_Cell[tuple[Tensor, Tensor]]):
    """One step of `LSTM`: `h, c = cell(x, (h, c))`."""

    _n_gates, _kind = 4, "lstm"
