"""Recurrent networks: the plain RNN, the GRU and the LSTM (Berglund 2017, Eqs. 2.37 to 2.40).

`step` has the formulas of one time step, and `unroll` repeats it along a sequence. The *cells* are
modules for one step, and the *layers* for whole sequences. In shapes, T counts time steps, B
sequences and H hidden units, and S the parts of a state: 2 for the LSTM's h and c, and otherwise 1.

In place of PyTorch's packed sequences, the layers take `lengths`. Padding then affects nothing, its
outputs are 0, and the last state is that of a sequence's last real step. A layer is one node of the
graph for each direction. In its backward pass, a float32 gradient below 5·10⁻²⁹ is set to 0, before
it turns subnormal and slow.
"""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import Array, devices
from minigrad.core import Tensor, raw
from minigrad.functional.fusion import fused
from minigrad.nn import noise
from minigrad.nn.linear import affine, fan_in_uniform
from minigrad.nn.module import Module, Parameter
from minigrad.nn.recurrent_fast import fast_unroll
from minigrad.ops.creation import tensor, zeros
from minigrad.ops.special import relu, sigmoid

State = TypeVar("State", bound=Tensor | tuple[Tensor, Tensor])  # h, or the LSTM's (h, c)
_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def step(
    kind: str, a_x: Array, a_h: Array, state: Sequence[Array], leak: Array | None
) -> list[Array]:
    """The next state, [h] or [h, c], of a cell whose `kind` is "tanh", "relu", "gru" or "lstm".

    The pre-activations come in two parts, a_x = x W_ihᵀ + b_ih and a_h = h W_hhᵀ + b_hh. Each is
    (B, gates·H), with the gates side by side. Each part of `state` is (B, H).
    """
    if kind == "lstm":
        # The forget gate f scales the old memory c, the input gate i the candidate g, and the
        # output gate o what h shows of the new memory.
        i, f, g, o = np.split(a_x + a_h, 4, axis=-1)
        c = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
        return [sigmoid(o) * np.tanh(c), c]
    if kind == "gru":
        # The reset gate r scales the old state's part in the candidate n. The update gate z
        # interpolates between the old state and the candidate.
        (r_x, z_x, n_x), (r_h, z_h, n_h) = np.split(a_x, 3, axis=-1), np.split(a_h, 3, axis=-1)
        r, z = sigmoid(r_x + r_h), sigmoid(z_x + z_h)
        n = np.tanh(n_x + r * n_h)
        return [z * state[0] + (1 - z) * n]
    # A leaky unit keeps the fraction `leak` of its old value.
    h = np.tanh(a_x + a_h) if kind == "tanh" else relu(a_x + a_h)
    return [h if leak is None else leak * state[0] + (1 - leak) * h]


@fused
def unroll(*arrays: Array, leak: Array | None, real: Array | None, kind: str) -> Array:
    """Run one cell over x (T, B, inputs) from `start` (S, B, H). Returns all states, (S, T, B, H).

    `arrays` are x, `start`, W_ih, W_hh, b_ih and b_hh. `real` is None, or a raw (T, B, 1) mask that
    is False at padding. A sequence's state passes through its padding unchanged.
    """
    x, start, w_ih, w_hh, b_ih, b_hh = arrays
    a_x, state, states = affine.plain(x, w_ih, b_ih), list(start), []
    for t in range(len(x)):
        new = step(kind, a_x[t], affine.plain(state[0], w_hh, b_hh), state, leak)
        if real is not None:
            new = [np.where(real[t], part, old) for part, old in zip(new, state, strict=True)]
        state = new
        states.append(np.stack(state))
    return np.stack(states, axis=1)


unroll.fast(fast_unroll)  # gives the same values and first derivatives, more quickly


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
        """Create the parameters weight_ih, weight_hh, bias_ih and bias_hh, named with `suffix`.

        They start uniform in ±1/√hidden_size, and have the gates stacked along the first axis.
        """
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
        """Check and store the two options that only the plain RNN has."""
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f'nonlinearity must be "tanh" or "relu", not {nonlinearity!r}')
        self.nonlinearity = self._kind = nonlinearity
        if leak is not None:
            fractions = devices.asarray(raw(leak), "cpu", dtype)
            in_range = ((fractions >= 0) & (fractions < 1)).all()
            if fractions.shape not in ((), (self.hidden_size,)) or not in_range:
                raise ValueError(f"leak must be one number in [0, 1), or {self.hidden_size} such")
            self.leak = tensor(np.broadcast_to(fractions, self.hidden_size), device=device)

    def _checked_input(self, x: ArrayLike, layout: str) -> Tensor:
        """Return `x` as a tensor, after checking its shape.

        `layout` names the axes before the features, as "time, batch". The batch may be absent.
        """
        x, n_axes = self.as_input(x), layout.count(",") + 2
        if x.ndim not in (n_axes - 1, n_axes) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{type(self).__name__} expects shape ({layout}, {self.input_size}), "
                f"with or without the batch axis, but got {x.shape}"
            )
        return x

    def _checked_state(self, hx: Any, shape: tuple[int, ...], x: Tensor) -> list[Tensor]:
        """Return the caller's state as a list, [h] or [h, c], each of `shape`. None gives zeros."""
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
        """Turn [h] or [h, c] into what PyTorch returns: h, or the tuple (h, c)."""
        return cast(State, tuple(parts) if self._kind == "lstm" else parts[0])


# ----------------------------------------------------------------------------- cells: one time step


class _Cell(Recurrent[State]):
    """The base of the cells: one set of weights, applied for one time step."""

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
        """Return the next state, given `input` (batch, input_size) and the previous state `hx`."""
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


# -------------------------------------------------------------------------- layers: whole sequences


class _Layers(Recurrent[State]):
    """The base of the layers: a stack of cells, each run over time in one or both directions."""

    weight_ih_l0: Parameter
    weight_hh_l0: Parameter

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        super().__init__(input_size, hidden_size, bias)
        if num_layers < 1 or not 0 <= dropout <= 1:
            raise ValueError(f"need num_layers ≥ 1, dropout in [0, 1], got {num_layers}, {dropout}")
        if dropout and num_layers == 1:
            warnings.warn("dropout acts between layers, so it needs num_layers > 1", stacklevel=2)
        self.num_layers, self.batch_first = num_layers, batch_first
        self.dropout, self.bidirectional = dropout, bidirectional
        self._directions = ["", "_reverse"] if bidirectional else [""]
        for layer in range(num_layers):
            n_inputs = hidden_size * len(self._directions) if layer else input_size
            for direction in self._directions:
                self._add_weights(f"_l{layer}{direction}", n_inputs, device, dtype)

    def forward(
        self,
        input: ArrayLike,
        hx: State | ArrayLike | None = None,
        lengths: ArrayLike | None = None,
    ) -> tuple[Tensor, State]:
        """Returns the top layer's h at every step, and the last state of every layer.

        input:   (T, B, input_size), or (B, T, input_size) with `batch_first`, or (T, input_size).
        hx:      the first state, (num_layers · directions, B, hidden_size). By default, zeros.
        lengths: how many steps of each sequence are real. What follows is padding: it affects
                 nothing, and its outputs are 0. Pass a list or a NumPy array, on either device.

        The output is laid out like the input, with directions · hidden_size features.
        """
        x = self._checked_input(input, "batch, time" if self.batch_first else "time, batch")
        single = x.ndim == 2
        x = x[:, None] if single else x.swapaxes(0, 1) if self.batch_first else x
        if not len(x):
            raise ValueError(f"{type(self).__name__} needs at least one time step")
        n_states = self.num_layers * len(self._directions)
        shape = (n_states, self.hidden_size) if single else (n_states, x.shape[1], self.hidden_size)
        starts: Array = np.stack(self._checked_state(hx, shape, x), axis=1)

        out, ends = self._run(x, starts[:, :, None] if single else starts, _real_steps(lengths, x))
        out = out[:, 0] if single else out.swapaxes(0, 1) if self.batch_first else out
        ends = ends[:, :, 0] if single else ends
        return cast(Tensor, out), self._as_state(list(ends.swapaxes(0, 1)))

    def _run(self, x: Array, starts: Array, real: Array | None) -> tuple[Array, Array]:
        """Run every layer and direction over x (T, B, inputs).

        Returns the top layer's outputs (T, B, directions·H), and the last states. Those and
        `starts` are (layers·directions, S, B, H).
        """
        if real is not None:
            x = np.where(real, x, 0)  # padding may hold anything, even NaN
        ends: list[Array] = []
        for layer in range(self.num_layers):
            if layer:
                x = noise.dropout(x, self.dropout, self.training)
            outputs = []
            for direction in self._directions:
                order = slice(None, None, -1 if direction else 1)
                arrays = x[order], starts[len(ends)], *self._weights(f"_l{layer}{direction}")
                mask = None if real is None else real[order]
                states = unroll(*arrays, leak=self.leak, real=mask, kind=self._kind)
                outputs.append(states[0, order])
                ends.append(states[:, -1])
            x = np.concatenate(outputs, axis=-1) if self.bidirectional else outputs[0]
        return x if real is None else x * real, np.stack(ends)


def _real_steps(lengths: ArrayLike | None, x: Tensor) -> Array | None:
    """The (T, B, 1) mask of the steps that are not padding, or None if there is no padding."""
    if lengths is None:
        return None
    counts, (n_steps, n_sequences) = devices.asarray(raw(lengths), "cpu"), x.shape[:2]
    if counts.shape != (n_sequences,) or not np.isin(counts, np.arange(n_steps + 1)).all():
        raise ValueError(
            f"lengths must be {n_sequences} whole numbers from 0 to {n_steps}, got {counts}"
        )
    real = np.arange(n_steps)[:, None, None] < counts[:, None]
    return None if real.all() else devices.asarray(real, x.device)


class RNN(_Layers[Tensor]):
    """h_t = tanh(x_t W_ihᵀ + b_ih + h_{t−1} W_hhᵀ + b_hh): `output, h = rnn(x, h)`.

    `leak`, which PyTorch lacks, turns on leaky integration: h_t = α h_{t−1} + (1 − α) tanh(…).
    It is α, fixed: one number in [0, 1), or one for each unit.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        leak: ArrayLike | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        layout = (num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, *layout, device=device, dtype=dtype)
        self._set_units(nonlinearity, leak, device, dtype)


class GRU(_Layers[Tensor]):
    """Gated recurrent units: `output, h = gru(x, h)`.

    h ← z·h + (1 − z)·n, with the candidate n = tanh(x W_inᵀ + b_in + r·(h W_hnᵀ + b_hn)). Each of
    the gates r and z is the sigmoid of an affine function of x and h.
    """

    _n_gates, _kind = 3, "gru"


class LSTM(_Layers[tuple[Tensor, Tensor]]):
    """Long short-term memory: `output, (h, c) = lstm(x, (h, c))`.

    c ← f·c + i·g and h ← o·tanh c. The gates i, f and o are sigmoids, and the candidate g is the
    tanh, of affine functions of x and h.
    """

    _n_gates, _kind = 4, "lstm"
