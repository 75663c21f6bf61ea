"""The gradient-propagation regulariser of Pascanu, Mikolov and Bengio (2013)."""

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array


def propagation_penalty(rnn: nn.RNN, outputs: Tensor, loss: Tensor) -> Array:
    """Ω, the mean of (‖δ_t ∂h_t/∂h_{t−1}‖ / ‖δ_t‖ − 1)², where δ_t = ∂loss/∂h_t.

    It is 0 if the error neither shrinks nor grows on its way back in time. `outputs` is what a
    one-layer, one-way `rnn` returned, and `loss` was computed from it. Add a multiple of Ω to the
    loss. δ and h count as constants, so only the recurrent weights get a gradient.
    """
    if not isinstance(rnn, nn.RNN) or rnn.num_layers > 1 or rnn.bidirectional:
        raise ValueError("the penalty is defined for an nn.RNN with one layer and one direction")
    (direct,) = mg.gradients(loss, [outputs], retain_graph=True)
    h, errors = mg.raw(outputs), mg.raw(direct).astype(np.float64)  # float64, since they may vanish
    if rnn.batch_first and h.ndim == 3:
        h, errors = h.swapaxes(0, 1), errors.swapaxes(0, 1)
    weight, leak = rnn.weight_hh_l0, 0 if rnn.leak is None else mg.raw(rnn.leak)

    # ∂h_t/∂h_{t−1} = diag(leak) + diag(slope_t) W, for each step but the first.
    squashed = (h[1:] - leak * h[:-1]) / (1 - leak)
    slope = (1 - squashed**2 if rnn.nonlinearity == "tanh" else squashed > 1e-6) * (1 - leak)
    errors, w = errors[1:], mg.raw(weight).astype(np.float64)
    for t in reversed(range(1, len(errors))):
        errors[t - 1] += errors[t] * leak + (errors[t] * slope[t]) @ w

    norms = np.linalg.norm(errors, axis=-1)
    reached: Array = (norms > 0).astype(h.dtype)
    unit = (errors / (norms + (norms == 0))[..., None]).astype(h.dtype)
    passed_back = Tensor((unit * slope).astype(h.dtype)) @ weight + Tensor(unit * leak)
    ratios: Array = np.linalg.norm(passed_back, axis=-1)
    count: Array = np.maximum(reached.sum(), 1)
    return ((ratios - 1) ** 2 * reached).sum() / count
