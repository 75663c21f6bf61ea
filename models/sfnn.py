"""The stochastic feedforward network and its loss (Berglund 2017, §2.3 and §3.6.3).

An SFNN is an MLP whose hidden units h are binary: each is 1 with probability σ(a), where a is its
input from the layer below (Eq. 2.23). The last hidden layer sets the distribution P(y | h) of the
targets. So P(y | x) = E P(y | h) is a mixture, and can have several modes. The loss −log P(y | x)
(Eq. 3.74) is intractable, and is estimated from M samples of all the hidden layers:

    L̃_M = −log (1/M) Σ_m P(y | h_m),   h_m ~ P(h | x)     (Eqs. 3.75 and 3.76)

A training step computes `_sampled_loss` on a batch, backpropagates, and lets an optimiser update
the weights. The class `SFNN` in sfnn_fitting.py adds the constructor, the checks and `fit`.

An `Array` is a NumPy array or a `Tensor`. Given a tensor, NumPy's own functions are differentiated.
The data may be either. Whatever has met a weight is a tensor.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, stochastic
from minigrad.arrays import Array
from minigrad.distributions import Bernoulli, Categorical, Distribution, Gaussian
from minigrad.models.scalers import InputScaler, Standardizer
from minigrad.nn.linear import affine

Draw = Callable[[Array], Array]  # given a layer's logits a, it samples h ~ Bernoulli(σ(a))


class StochasticNetwork(nn.Module):
    """The layers of an SFNN, and its loss.

    A departure from the paper: each layer reads centred values, x − mean(x) or h − ½. The biases
    can absorb that shift, so the family of models is the same. It allows a higher learning rate.
    """

    layers: nn.ModuleList  # an affine map into each hidden layer, and one into the output
    n_stochastic: list[int]  # how many units of each hidden layer are binary
    n_samples: int  # M
    estimator: stochastic.Estimator  # of the gradient through the binary units
    output: str  # the family of P(y | h): "bernoulli", "categorical" or "gaussian"
    groups: list[int] | None  # categorical y is one-hot; [3, 2] means two variables, in 5 columns
    input_scaler: InputScaler  # a fixed shift and scale for each column of x
    input_mean: Tensor  # of the scaled training inputs
    # Only for Gaussian targets, which are modelled in standardised units:
    target_scaler: Standardizer  # each target's fixed mean and scale
    log_std: Tensor  # a learned log standard deviation for each target
    deviation: "Deviation"  # makes that depend on h

    def _sampled_loss(self, x: Array, y: Array, known: Array | None) -> Array:
        """L̃_M (Eq. 3.75), averaged over the rows of x, (rows, inputs), and y, (rows, targets).

        `known` is None, or a mask in the shape of y that is false where a target is missing.
        """

        def log_p(draw: Draw) -> Array:
            """log P(y | h_m) for each sample and row: (M, rows), or (rows,) if none is drawn."""
            return self._log_prob(y, self._hidden(x, draw), known)

        if not any(self.n_stochastic):  # an ordinary MLP: nothing is drawn, and the loss is exact
            return -log_p(stochastic.bernoulli).mean()
        # This calls `log_p` with a `draw` of its own, whose first call adds the axis of M samples.
        # It returns log (1/M) Σ exp log_p for each row. Backpropagation from there gives the output
        # layer the gradient of Eq. 3.81, and the logits of the binary units the estimator's, such
        # as Eq. 3.87. The estimators' formulas are in minigrad/stochastic/estimators.py.
        log_likelihoods = stochastic.network_expectation(
            log_p, self.estimator, n_samples=self.n_samples, log=True
        )
        return -log_likelihoods.mean()

    def _hidden(self, x: ArrayLike, draw: Draw = stochastic.bernoulli) -> Array:
        """Sample the hidden layers from the bottom up (Eq. 3.76), and return the last one.

        In the loss, the first `draw` turns logits (rows, n) into M samples, (M, rows, n), so the
        samples share the first layer's matrix product. Later draws take one sample for each of the
        M. The default `draw` takes one sample throughout.
        """
        h = self.input_scaler(self.as_input(x))  # `as_input` gives x the model's dtype and device
        for depth, n_binary in enumerate(self.n_stochastic):
            centre = self.input_mean if depth == 0 else 0.5
            a = self.layers[depth](h - centre)
            if n_binary == a.shape[-1]:
                h = draw(a)  # Eq. 2.23
            elif n_binary == 0:
                h = mg.sigmoid(a)
            else:  # a hybrid layer (§2.3): binary units first, then deterministic sigmoids
                binary, smooth = draw(a[..., :n_binary]), mg.sigmoid(a[..., n_binary:])
                smooth = np.broadcast_to(smooth, binary.shape[:-1] + smooth.shape[-1:])
                h = np.concatenate([binary, smooth], axis=-1)
        return h

    def _log_prob(self, y: Array, h: Array, known: Array | None = None) -> Array:
        """log P(y | h) for the last hidden layer h, summed over each row's known targets."""
        return self._distribution_given(h).log_prob(y, self._output(h), known)

    def _output(self, h: Array) -> Array:
        """The output layer, (..., targets): logits, or Gaussian means in the data's units."""
        a = self.layers[-1](h - 0.5)
        return self.target_scaler.restore(a) if self.output == "gaussian" else a

    def _distribution_given(self, h: Array) -> Distribution:
        """The distribution of y, whose logits or means are `_output(h)`."""
        if self.output == "gaussian":  # its argument is the log standard deviation, in y's units
            return Gaussian(self.deviation(self.log_std, h) + self.target_scaler.log_scale)
        return self.distribution

    @property
    def distribution(self) -> Distribution:
        """The distribution of y, whose logits or means the output layer gives.

        A Gaussian's standard deviation depends on the last hidden layer h. This has that of h = ½.
        """
        if self.output == "gaussian":
            return self._distribution_given(np.full_like(mg.raw(self.deviation.weight)[0], 0.5))
        return Categorical(self.groups) if self.output == "categorical" else Bernoulli()


_MAX_LOG_STD_SHIFT = 5.0  # c in `Deviation`


class Deviation(nn.Module):
    """The standard deviation of each standardised Gaussian target, given the last hidden layer h:

        std = exp(s + c·tanh(gain·W(h − ½) / c)) + floor

    §2.3 allows a variance output, and this form of it is ours. One component of the mixture can
    then be a spike and another a long tail. s is the network's `log_std`. W is learned and starts
    at 0, and c bounds its effect. The small gain, chosen on validation data, makes std learn more
    slowly than the means. Otherwise it would shrink around single training rows, the more so with
    many targets. `floor` keeps the likelihood finite where the data repeat one value: `fit` sets it
    for each such target, and leaves it at 0 for the others.
    """

    def __init__(self, n_hidden: int, n_targets: int, device: str | None, dtype: DTypeLike):
        self.weight = nn.Parameter(mg.zeros((n_targets, n_hidden), dtype, device))
        self.floor = mg.zeros(n_targets, dtype, device)

    def forward(self, log_std: Array, h: Array) -> Array:
        """Return log std, (..., targets), given s, (targets,), and h, (..., hidden units)."""
        n_targets, n_hidden = self.weight.shape
        gain = 3 / (n_hidden * math.sqrt(n_targets))
        shift = gain * affine(h - 0.5, self.weight, None)  # W(h − ½), with no bias
        shift = _MAX_LOG_STD_SHIFT * np.tanh(shift / _MAX_LOG_STD_SHIFT)
        std: Array = np.exp(log_std + shift) + self.floor
        return np.log(std)
