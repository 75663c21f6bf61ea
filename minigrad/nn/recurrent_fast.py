"""The fast pass of `recurrent.unroll`: backpropagation through time, written out by hand.

Read `recurrent.step` first: it has the formulas, and its file defines S, T, B and H. A name d_x is
the loss's gradient with respect to x.

Only the product h W_hhᵀ, and its transpose in the backward pass, must wait for the neighbouring
step. All other products are taken over the whole sequence at once. Gates are stored as
(gate, T, B, H), so that one gate at one step is contiguous. σ(a) is computed as ½ + ½ tanh(a/2),
with the inner ½ folded into the weights, so one call of tanh serves several gates.

Each kind of cell gives its elementwise work as two functions. They share the array `gates`, which
starts as the input's part of the pre-activations, and the states, (S, T + 1, B, H) with the start.

- `forward(t, a_h)` takes a_h = h W_hhᵀ, writes state t + 1, and leaves in gates[:, t] the
  activations that the backward pass needs.
- `backward(t, d_state, d_gates)` takes the gradient of state t + 1 and writes that of the
  pre-activations. If state t reaches t + 1 other than through W_hh, `d_state` becomes that part.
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
    """The forward and backward step of the plain RNN. With a leak, `gates` keeps activations."""
    activations = h[1:] if leak is None else gates[0]

    def forward(t: int, a_h: Raw) -> None:
        a, new = a_h[0], activations[t]
        a += gates[0, t]
        if kind == "tanh":
            np.tanh(a, out=new)
        else:
            np.maximum(a, 0, out=new)
        if leak is not None:
            np.add(new, leak * (h[t] - new), out=h[t + 1])

    def backward(t: int, d_state: Raw, d_gates: Raw) -> None:
        new = activations[t]
        np.multiply(d_state, 1 - new * new if kind == "tanh" else new > 0, out=d_gates)
        if leak is not None:
            d_gates *= 1 - leak
            d_state *= leak

    return forward, backward


def _gru_steps(gates: Raw, h: Raw, n_bias: Raw) -> Steps:
    """The forward and backward step of the GRU. `gates` holds r, z, n, and n_h = h W_hnᵀ + b_hn."""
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
    """Write the gradients of the four pre-activations, and scale d_h by the update gate."""
    d_r, d_z, d_n_h, d_n_x, d_h, r, z, n, n_h, h = arrays
    through_n = d_h * (1 - z)
    d_h *= z
    d_z[...] = through_n * z * (h - n)
    d_n_x[...] = through_n * (1 - n * n)
    d_n_h[...] = d_n_x * r
    d_r[...] = d_n_h * n_h * (1 - r)


def _lstm_steps(gates: Raw, h: Raw, c: Raw) -> Steps:
    """The forward and backward step of the LSTM. `gates` holds i, f, g and o."""

    def forward(t: int, a_h: Raw) -> None:
        a_h += gates[:, t]
        _lstm_forward(c[t + 1], *np.tanh(a_h, out=gates[:, t]), c[t])
        np.multiply(np.tanh(c[t + 1]), gates[3, t], out=h[t + 1])

    def backward(t: int, d_state: Raw, d_gates: Raw) -> None:
        _lstm_backward(*d_gates, *d_state, *gates[:, t], c[t], np.tanh(c[t + 1]))

    return forward, backward


@in_one_pass
def _lstm_forward(*arrays: Raw) -> None:
    """Turn tanh(a/2) into σ(a) for the gates i, f and o, and write the new memory."""
    new_c, i, f, g, o, c = arrays
    for gate in (i, f, o):
        gate *= 0.5
        gate += 0.5
    new_c[...] = f * c + i * g


@in_one_pass
def _lstm_backward(*arrays: Raw) -> None:
    """Write the gradients of the four pre-activations, and carry d_c back to the old memory."""
    d_i, d_f, d_g, d_o, d_h, d_c, i, f, g, o, c, tanh_c = arrays
    d_tanh_c = d_h * o
    d_o[...] = d_tanh_c * tanh_c * (1 - o)
    d_c += d_tanh_c * (1 - tanh_c * tanh_c)
    d_c_times_i = d_c * i
    d_i[...] = d_c_times_i * g * (1 - i)
    d_g[...] = d_c_times_i * (1 - g * g)
    d_c *= f
    d_f[...] = d_c * c * (1 - f)


def _needed_units(used: Raw) -> Raw:
    """A mask (T, B, H) of the units on which the states marked in `used` (S, T, B, H) depend.

    They are the used units themselves, and all units before a sequence's last used step.
    """
    units: Raw = np.any(used, axis=0)
    steps = devices.module_of(used).arange(len(units))[:, None, None]
    last = np.where(units.any(axis=2, keepdims=True), steps, 0).max(axis=0)
    needed: Raw = units | (steps < last)
    return needed


def fast_unroll(
    *arrays: Raw, leak: Raw | None, real: Raw | None, kind: str
) -> tuple[Raw, Rule, Rule]:
    """Compute `unroll` on raw arrays. Returns the states (S, T, B, H), and two backward functions.

    The first is the usual one. The second also takes a mask of the states that the loss uses.
    """
    x, start, w_ih, w_hh, b_ih, b_hh = arrays
    (n_steps, batch, n_inputs), size = x.shape, w_hh.shape[1]
    n_gates, n_rows = len(w_hh) // size, n_steps * batch

    # An extra input that is always 1 adds the biases within the product, and later sums their
    # gradient. `folded` counts the entries of b_hh that are added so: all but the GRU's b_hn, which
    # the reset gate multiplies.
    folded = 2 * size if kind == "gru" else len(b_hh)
    bias = np.concatenate([b_ih[:folded] + b_hh[:folded], b_ih[folded:]])
    inputs = np.concatenate([x, np.ones_like(x[..., :1])], axis=2).reshape(n_rows, n_inputs + 1)
    w_input = np.concatenate([w_ih, bias[:, None]], axis=1).reshape(n_gates, size, n_inputs + 1)
    w_backward = w_hh.reshape(n_gates, size, size)
    w_input, w_hidden = w_input.swapaxes(1, 2).copy(), w_backward.swapaxes(1, 2).copy()
    for sigmoid_gate in {"gru": (0, 1), "lstm": (0, 1, 3)}.get(kind, ()):
        w_input[sigmoid_gate] *= 0.5
        w_hidden[sigmoid_gate] *= 0.5

    # Under `jit` or `vmap`, a new buffer must be a tracer if any of these is one.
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
    np.matmul(inputs, w_input, out=gates[:n_gates].reshape(n_gates, n_rows, size))
    for t in range(n_steps):
        step(t, states[0, t] @ w_hidden)
        if real is not None:
            states[:, t + 1] = np.where(real[t], states[:, t + 1], states[:, t])

    def through_time(
        inputs: Raw, gates: Raw, states: Raw, g: Raw, wanted: Collection[int]
    ) -> tuple[Raw | None, ...]:
        """Backpropagate g, the states' gradient (S, T, B, H), to the six arguments of `unroll`."""
        _, step_back = steps_on(gates, states)
        d_gates = kinds.empty(gates.shape, g, states)
        d_state = kinds.zeros(start.shape, g, states)
        d_h, h_has_direct_path = d_state[0], kind == "gru" or leak is not None
        for t in reversed(range(n_steps)):
            d_state += g[:, t]
            if t % 8 == 7:  # zero a vanishing gradient before it turns subnormal
                d_state[...] = flushed(d_state)
            if real is not None:  # at padding, the gradient bypasses the step
                d_padded = d_state * ~real[t]
                d_state -= d_padded
            step_back(t, d_state, d_gates[:, t])
            for gate, part in enumerate(d_gates[:n_gates, t] @ w_backward):
                if gate or h_has_direct_path:
                    d_h += part
                else:
                    d_h[...] = part
            if real is not None:
                d_state += d_padded

        # The weights' gradients, each as one product over all steps.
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
        """Backpropagate from the `used` states alone, so that a NaN elsewhere does not spread.

        What they do not depend on is set to 0 first. Returns the gradients, and for each argument a
        mask of its entries that the used states depend on.
        """
        units = _needed_units(used)
        rows: Raw = np.any(units, axis=2, keepdims=True)
        with_start = np.concatenate([np.broadcast_to(rows[:1], units[:1].shape), units])
        needed = np.where(rows.reshape(n_rows, 1), inputs, 0), np.where(units, gates, 0)
        gradients = through_time(*needed, np.where(with_start, states, 0), g, wanted)
        biases = np.concatenate([np.any(units, axis=(0, 1))] * n_gates)
        weights = biases[:, None]
        return gradients, (rows, rows[0], weights, weights, biases, biases)

    return states[:, 1:], functools.partial(through_time, inputs, gates, states), masked_backward
