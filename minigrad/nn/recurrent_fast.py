"""The fast pass of `recurrent.unroll`: backpropagation through time, written out by hand.

Only h W_hhᵀ and its transpose have to wait for the step before. All other products are taken over
the whole sequence at once. Gates are stored as (gate, T, B, H), so that one gate at one step is a
contiguous block, and σ(a) is computed as ½ + ½ tanh(a/2), with the inner ½ folded into the weights.
"""

from typing import Any, ClassVar

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.arrays.devices import in_one_pass


class _Steps:
    """The elementwise work of one kind of cell.

    `gates` (G, T, B, H) comes in as the input's part of the pre-activations, and `forward`
    overwrites it with the activations. `states` is (S, T + 1, B, H), the start included.
    """

    scales: ClassVar[tuple[float, ...]] = (1,)  # ½ for each sigmoid gate
    extra_slots = 0

    def __init__(self, gates: Array, states: Array):
        self.gates, self.states, self.h = gates, states, states[0]

    def forward(self, t: int, a_h: Array) -> None:
        """Write state t + 1, given the old state's part of the pre-activations, (G, B, H)."""
        raise NotImplementedError

    def backward(self, t: int, d_state: Array, d_gates: Array) -> bool:
        """Write the pre-activations' gradient at step t, given that of state t + 1.

        Leaves in `d_state` what reaches state t without passing through W_hh, and says whether
        any of that reaches h.
        """
        raise NotImplementedError


class _PlainSteps(_Steps):
    def __init__(self, gates: Array, states: Array, kind: str, leak: Array):
        super().__init__(gates, states)
        self.is_tanh, self.leak = kind == "tanh", leak
        self.squashed = self.h[1:] if leak is None else gates[0]

    def forward(self, t: int, a_h: Array) -> None:
        a, new = a_h[0], self.squashed[t]
        a += self.gates[0, t]
        if self.is_tanh:
            np.tanh(a, out=new)
        else:
            np.maximum(a, 0, out=new)
        if self.leak is not None:
            np.add(new, self.leak * (self.h[t] - new), out=self.h[t + 1])

    def backward(self, t: int, d_state: Array, d_gates: Array) -> bool:
        new, d_a = self.squashed[t], d_gates[0]
        np.multiply(d_state[0], 1 - new * new if self.is_tanh else new > 0, out=d_a)
        if self.leak is not None:
            d_a *= 1 - self.leak
            d_state *= self.leak
        return self.leak is not None


class _GRUSteps(_Steps):
    scales = (0.5, 0.5, 1)
    extra_slots = 1  # the reset gate scales n_h but not n_x, so their gradients differ

    def __init__(self, gates: Array, states: Array, n_bias: Array):
        super().__init__(gates, states)
        self.n_h, self.n_bias = np.empty_like(gates[2]), np.zeros_like(self.h[0]) + n_bias

    def forward(self, t: int, a_h: Array) -> None:
        r_and_z, n = self.gates[:2, t], self.gates[2, t]
        both = a_h[:2]
        both += r_and_z
        np.tanh(both, out=both)
        both *= 0.5
        np.add(both, 0.5, out=r_and_z)
        n += r_and_z[0] * np.add(a_h[2], self.n_bias, out=self.n_h[t])
        np.tanh(n, out=n)
        np.add(n, r_and_z[1] * (self.h[t] - n), out=self.h[t + 1])

    def backward(self, t: int, d_state: Array, d_gates: Array) -> bool:
        _gru_backward(*d_gates, d_state[0], *self.gates[:, t], self.n_h[t], self.h[t])
        return True


@in_one_pass
def _gru_backward(*arrays: Array) -> None:
    d_r, d_z, d_n_h, d_n_x, d_h, r, z, n, n_h, h = arrays
    through_n = d_h * (1 - z)
    d_h *= z
    d_z[...] = through_n * z * (h - n)
    d_n_x[...] = through_n * (1 - n * n)
    d_n_h[...] = d_n_x * r
    d_r[...] = d_n_h * n_h * (1 - r)


class _LSTMSteps(_Steps):
    scales = (0.5, 0.5, 1, 0.5)

    def forward(self, t: int, a_h: Array) -> None:
        gates, c, new_h = self.gates[:, t], self.states[1], self.h[t + 1]
        a_h += gates
        np.tanh(a_h, out=gates)
        _lstm_forward(c[t + 1], *gates, c[t])
        np.tanh(c[t + 1], out=new_h)
        new_h *= gates[3]

    def backward(self, t: int, d_state: Array, d_gates: Array) -> bool:
        c = self.states[1]
        _lstm_backward(*d_gates, *d_state, *self.gates[:, t], c[t], np.tanh(c[t + 1]))
        return False


@in_one_pass
def _lstm_forward(*arrays: Array) -> None:
    new_c, i, f, g, o, c = arrays
    for gate in (i, f, o):
        gate *= 0.5
        gate += 0.5
    new_c[...] = f * c + i * g


@in_one_pass
def _lstm_backward(*arrays: Array) -> None:
    d_i, d_f, d_g, d_o, d_h, d_c, i, f, g, o, c, shown = arrays
    d_shown = d_h * o
    d_o[...] = d_shown * shown * (1 - o)
    d_c += d_shown * (1 - shown * shown)
    taken = d_c * i
    d_i[...] = taken * g * (1 - i)
    d_g[...] = taken * (1 - g * g)
    d_c *= f
    d_f[...] = d_c * c * (1 - f)


def fast_unroll(
    x: Array,
    start: Array,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array,
    b_hh: Array,
    leak: Array,
    real: Array,
    kind: str,
) -> Any:
    xp, dtype = devices.array_module(devices.device_of(x)), np.result_type(x, start, w_ih, w_hh)
    (n_steps, batch, n_inputs), size = x.shape, w_hh.shape[1]
    n_gates, n_rows = len(w_hh) // size, n_steps * batch

    # A last input that is always 1 adds the biases within the product, and later sums their
    # gradient. Only the GRU's b_hn cannot join in, since the reset gate multiplies it.
    inputs = xp.ones((n_steps, batch, n_inputs + 1), dtype)
    inputs[..., :-1] = x
    inputs = inputs.reshape(n_rows, n_inputs + 1)
    from_x = xp.zeros((n_gates, n_inputs + 1, size), dtype)
    from_x[:, :-1] = w_ih.reshape(n_gates, size, n_inputs).swapaxes(1, 2)
    n_folded = 2 if kind == "gru" else n_gates
    if b_ih is not None:
        from_x[:, -1] = b_ih.reshape(n_gates, size)
        from_x[:n_folded, -1] += b_hh.reshape(n_gates, size)[:n_folded]
    to_h = w_hh.reshape(n_gates, size, size).astype(dtype, copy=False)
    from_h = to_h.swapaxes(1, 2).copy()

    gates = xp.empty((n_gates, n_steps, batch, size), dtype)
    states = xp.empty((len(start), n_steps + 1, batch, size), dtype)
    states[:, 0] = start
    cell: _Steps
    if kind == "lstm":
        cell = _LSTMSteps(gates, states)
    elif kind == "gru":
        cell = _GRUSteps(gates, states, 0 if b_hh is None else b_hh[2 * size :])
    else:
        cell = _PlainSteps(gates, states, kind, leak)
    for gate, scale in enumerate(cell.scales):
        from_x[gate] *= scale
        from_h[gate] *= scale

    np.matmul(inputs, from_x, out=gates.reshape(n_gates, n_rows, size))
    for t in range(n_steps):
        cell.forward(t, states[0, t] @ from_h)
        if real is not None:
            states[:, t + 1] = np.where(real[t], states[:, t + 1], states[:, t])

    def backward(g: Array, wanted: Any) -> Any:
        d_gates = xp.empty((n_gates + cell.extra_slots, n_steps, batch, size), dtype)
        d_start = _back_through_time(cell, g, d_gates, to_h, real)
        d_gates = d_gates.reshape(len(d_gates), n_rows, size)
        d_a = d_gates[:n_gates]

        d_w_hh = d_a.swapaxes(1, 2) @ states[0, :-1].reshape(n_rows, size)
        d_unfolded = d_a[n_folded:].sum(axis=1)
        if kind == "gru":
            d_a[2] = d_gates[3]  # from here on, the gradient of the input's part
        d_w_ih = d_a.swapaxes(1, 2) @ inputs
        d_bias = d_w_ih[..., -1]
        d_x = None
        if 0 in wanted:
            d_x = (d_a @ w_ih.reshape(n_gates, size, n_inputs)).sum(axis=0).reshape(x.shape)
        return (
            d_x,
            d_start,
            d_w_ih[..., :-1].reshape(w_ih.shape),
            d_w_hh.reshape(w_hh.shape),
            d_bias.reshape(-1),
            np.concatenate([d_bias[:n_folded], d_unfolded]).reshape(-1),
        )

    return states[:, 1:], backward


def _back_through_time(cell: _Steps, g: Array, d_gates: Array, to_h: Array, real: Array) -> Array:
    """Fill in `d_gates` from the last step to the first. Returns the gradient of the start."""
    d_state = np.zeros_like(cell.states[:, 0])
    d_h, n_gates = d_state[0], len(to_h)
    # A vanishing gradient is set to 0 (below 5e-29 in float32) before it turns subnormal, where
    # many processors compute ten times more slowly.
    negligible = min(float(np.finfo(d_state.dtype).tiny) * 2.0**32, 1e-28)
    for t in reversed(range(g.shape[1])):
        d_state += g[:, t]
        if t % 8 == 7:
            d_state *= np.abs(d_state) > negligible
        if real is not None:
            skipping = d_state * ~real[t]
            d_state -= skipping
        reaches_h = cell.backward(t, d_state, d_gates[:, t])
        for gate, part in enumerate(d_gates[:n_gates, t] @ to_h):
            if gate or reaches_h:
                d_h += part
            else:
                d_h[...] = part
        if real is not None:
            d_state += skipping
    return d_state
