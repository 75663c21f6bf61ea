"""The fast pass of `recurrent.unroll`: backpropagation through time, written out by hand.

Only h W_hhᵀ and its transpose have to wait for the step before. All other products are taken over
the whole sequence at once. Gates are stored as (gate, T, B, H), so that one gate at one step is a
contiguous block, and σ(a) is computed as ½ + ½ tanh(a/2), with the inner ½ folded into the weights.

Each kind of cell gives its elementwise work as two functions. They share `gates`, which comes in as
the input's part of the pre-activations, and `states`, which is (S, T + 1, B, H) with the start.
`forward(t, a_h)` overwrites gates[:, t] with the activations, and writes state t + 1.
`backward(t, d_state, d_gates)` writes the pre-activations' gradient, and leaves in `d_state` what
reaches state t without passing through W_hh.
"""

import functools
from collections.abc import Callable, Collection

import numpy as np

from minigrad.arrays import devices, kinds
from minigrad.arrays.devices import in_one_pass
from minigrad.arrays.numerics import flushed
from minigrad.arrays.types import Raw
from minigrad.core import Rule

Steps = tuple[Callable[[int, Raw], None], Callable[[int, Raw, Raw], None]]


def _plain_steps(gates: Raw, h: Raw, kind: str, leak: Raw | None) -> Steps:
    squashed = h[1:] if leak is None else gates[0]

    def forward(t: int, a_h: Raw) -> None:
        a, new = a_h[0], squashed[t]
        a += gates[0, t]
        if kind == "tanh":
            np.tanh(a, out=new)
        else:
            np.maximum(a, 0, out=new)
        if leak is not None:
            np.add(new, leak * (h[t] - new), out=h[t + 1])

    def backward(t: int, d_state: Raw, d_gates: Raw) -> None:
        new = squashed[t]
        np.multiply(d_state, 1 - new * new if kind == "tanh" else new > 0, out=d_gates)
        if leak is not None:
            d_gates *= 1 - leak
            d_state *= leak

    return forward, backward


def _gru_steps(gates: Raw, h: Raw, n_bias: Raw) -> Steps:
    n_h, n_bias = gates[3], np.zeros_like(h[0]) + n_bias

    def forward(t: int, a_h: Raw) -> None:
        both, r_and_z, n = a_h[:2], gates[:2, t], gates[2, t]
        both += r_and_z
        np.tanh(both, out=both)
        both *= 0.5
        np.add(both, 0.5, out=r_and_z)
        n += r_and_z[0] * np.add(a_h[2], n_bias, out=n_h[t])
        np.tanh(n, out=n)
        np.add(n, r_and_z[1] * (h[t] - n), out=h[t + 1])

    def backward(t: int, d_state: Raw, d_gates: Raw) -> None:
        _gru_backward(*d_gates, d_state[0], *gates[:, t], h[t])

    return forward, backward


@in_one_pass
def _gru_backward(*arrays: Raw) -> None:
    d_r, d_z, d_n_h, d_n_x, d_h, r, z, n, n_h, h = arrays
    through_n = d_h * (1 - z)
    d_h *= z
    d_z[...] = through_n * z * (h - n)
    d_n_x[...] = through_n * (1 - n * n)
    d_n_h[...] = d_n_x * r
    d_r[...] = d_n_h * n_h * (1 - r)


def _lstm_steps(gates: Raw, h: Raw, c: Raw) -> Steps:
    def forward(t: int, a_h: Raw) -> None:
        a_h += gates[:, t]
        _lstm_forward(c[t + 1], *np.tanh(a_h, out=gates[:, t]), c[t])
        np.multiply(np.tanh(c[t + 1]), gates[3, t], out=h[t + 1])

    def backward(t: int, d_state: Raw, d_gates: Raw) -> None:
        _lstm_backward(*d_gates, *d_state, *gates[:, t], c[t], np.tanh(c[t + 1]))

    return forward, backward


@in_one_pass
def _lstm_forward(*arrays: Raw) -> None:
    new_c, i, f, g, o, c = arrays
    for gate in (i, f, o):
        gate *= 0.5
        gate += 0.5
    new_c[...] = f * c + i * g


@in_one_pass
def _lstm_backward(*arrays: Raw) -> None:
    d_i, d_f, d_g, d_o, d_h, d_c, i, f, g, o, c, shown = arrays
    d_shown = d_h * o
    d_o[...] = d_shown * shown * (1 - o)
    d_c += d_shown * (1 - shown * shown)
    taken = d_c * i
    d_i[...] = taken * g * (1 - i)
    d_g[...] = taken * (1 - g * g)
    d_c *= f
    d_f[...] = d_c * c * (1 - f)


def _needed_units(used: Raw) -> Raw:
    """Which units (T, B, H) the `used` states (S, T, B, H) depend on.

    They are the used ones, and all at each step that comes before a sequence's last used step.
    """
    units: Raw = np.any(used, axis=0)
    steps = devices.module_of(used).arange(len(units))[:, None, None]
    last = np.where(units.any(axis=2, keepdims=True), steps, 0).max(axis=0)
    needed: Raw = units | (steps < last)
    return needed


def fast_unroll(
    *arrays: Raw, leak: Raw | None, real: Raw | None, kind: str
) -> tuple[Raw, Rule, Rule]:
    x, start, w_ih, w_hh, b_ih, b_hh = arrays
    (n_steps, batch, n_inputs), size = x.shape, w_hh.shape[1]
    n_gates, n_rows = len(w_hh) // size, n_steps * batch

    # A last input that is always 1 adds the biases within the product, and later sums their
    # gradient. Only the GRU's b_hn cannot join in, since the reset gate multiplies it.
    folded = 2 * size if kind == "gru" else len(b_hh)
    bias = np.concatenate([b_ih[:folded] + b_hh[:folded], b_ih[folded:]])
    inputs = np.concatenate([x, np.ones_like(x[..., :1])], axis=2).reshape(n_rows, n_inputs + 1)
    from_x = np.concatenate([w_ih, bias[:, None]], axis=1).reshape(n_gates, size, n_inputs + 1)
    to_h = w_hh.reshape(n_gates, size, size)
    from_x, from_h = from_x.swapaxes(1, 2).copy(), to_h.swapaxes(1, 2).copy()
    for sigmoid_gate in {"gru": (0, 1), "lstm": (0, 1, 3)}.get(kind, ()):
        from_x[sigmoid_gate] *= 0.5
        from_h[sigmoid_gate] *= 0.5

    sources = [a for a in (*arrays, leak, real) if a is not None]
    # The GRU's reset gate scales n_h but not n_x, so those two take a slot each.
    gates = kinds.empty((n_gates + (kind == "gru"), n_steps, batch, size), *sources)
    states = kinds.empty((len(start), n_steps + 1, batch, size), *sources)
    states[:, 0] = start

    def steps_on(gates: Raw, states: Raw) -> Steps:
        if kind == "lstm":
            return _lstm_steps(gates, *states)
        if kind == "gru":
            return _gru_steps(gates, states[0], b_hh[folded:])
        return _plain_steps(gates, states[0], kind, leak)

    step, _ = steps_on(gates, states)
    np.matmul(inputs, from_x, out=gates[:n_gates].reshape(n_gates, n_rows, size))
    for t in range(n_steps):
        step(t, states[0, t] @ from_h)
        if real is not None:
            states[:, t + 1] = np.where(real[t], states[:, t + 1], states[:, t])

    def through_time(
        inputs: Raw, gates: Raw, states: Raw, g: Raw, wanted: Collection[int]
    ) -> tuple[Raw | None, ...]:
        _, step_back = steps_on(gates, states)
        d_gates = kinds.empty(gates.shape, g, states)
        d_state = kinds.zeros(start.shape, g, states)
        d_h, h_is_kept = d_state[0], kind == "gru" or leak is not None
        for t in reversed(range(n_steps)):
            d_state += g[:, t]
            if t % 8 == 7:  # a vanishing gradient
                d_state[...] = flushed(d_state)
            if real is not None:
                skipping = d_state * ~real[t]
                d_state -= skipping
            step_back(t, d_state, d_gates[:, t])
            for gate, part in enumerate(d_gates[:n_gates, t] @ to_h):
                if gate or h_is_kept:
                    d_h += part
                else:
                    d_h[...] = part
            if real is not None:
                d_state += skipping

        d_a = d_gates[:n_gates].reshape(n_gates, n_rows, size)
        d_w_hh = (d_a.swapaxes(1, 2) @ states[0, :-1].reshape(n_rows, size)).reshape(w_hh.shape)
        d_unfolded = d_a[folded // size :].sum(axis=1).ravel()
        if kind == "gru":  # from here on, the gradient of the input's part
            d_a[2] = d_gates[3].reshape(n_rows, size)
        d_w_ih = (d_a.swapaxes(1, 2) @ inputs).reshape(len(w_ih), n_inputs + 1)
        d_b_hh, d_x = np.concatenate([d_w_ih[:folded, -1], d_unfolded]), None
        if 0 in wanted:
            d_x = (d_a @ w_ih.reshape(n_gates, size, n_inputs)).sum(axis=0).reshape(x.shape)
        return d_x, d_state, d_w_ih[:, :-1], d_w_hh, d_w_ih[:, -1], d_b_hh

    def masked_backward(g: Raw, wanted: Collection[int], used: Raw) -> tuple[object, object]:
        """What no used state depends on is set to 0 first, so that a NaN there does not spread."""
        units = _needed_units(used)
        rows: Raw = np.any(units, axis=2, keepdims=True)
        with_start = np.concatenate([np.broadcast_to(rows[:1], units[:1].shape), units])
        needed = np.where(rows.reshape(n_rows, 1), inputs, 0), np.where(units, gates, 0)
        gradients = through_time(*needed, np.where(with_start, states, 0), g, wanted)
        biases = np.concatenate([np.any(units, axis=(0, 1))] * n_gates)
        weights = biases[:, None]
        return gradients, (rows, rows[0], weights, weights, biases, biases)

    return states[:, 1:], functools.partial(through_time, inputs, gates, states), masked_backward
