"""Recurrent layers, which run a cell along whole sequences (Berglund 2017, Eqs. 2.37 to 2.40).

In place of packed sequences they take `lengths`. Padding then affects nothing, its outputs are 0,
and the last state is that of a sequence's last real step. A layer is one node of the graph for each
direction. On its way back, a float32 gradient below 5·10⁻²⁹ is set to 0, before it turns subnormal
and slow.
"""

import warnings
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import Array, devices
from minigrad.core import Tensor, raw
from minigrad.functional.fusion import fused
from minigrad.nn import noise
from minigrad.nn.cells import Recurrent, State, step
from minigrad.nn.linear import affine
from minigrad.nn.module import Parameter
from minigrad.nn.recurrent_fast import fast_unroll


@fused
def unroll(*arrays: Array, leak: Array | None, real: Array | None, kind: str) -> Array:
    """The state after each step of x (T, B, inputs), as (S, T, B, H), from `start` (S, B, H).

    S is 2 for the LSTM's h and c, and otherwise 1. `real` is None, or a raw (T, B, 1) mask that is
    False at padding. A sequence's state passes through its padding unchanged.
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


unroll.fast(fast_unroll)


class _Layers(Recurrent[State]):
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
        """All layers and directions, time first. States are (layers · directions, S, B, H)."""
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
    """Gated recurrent units: `output, h = gru(x, h)`. The formulas are in `cells.step`."""

    _n_gates, _kind = 3, "gru"


class LSTM(_Layers[tuple[Tensor, Tensor]]):
    """Long short-term memory: `output, (h, c) = lstm(x, (h, c))`. See `cells.step`."""

    _n_gates, _kind = 4, "lstm"
