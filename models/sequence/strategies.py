"""Five strategies to fill a gap in a sequence, and their losses (Berglund 2017, §2.6.1, Table 2.6).

A sequence x is a (T, D) array. Its step x_t is a one-hot symbol, D binary keys or D real numbers.
`holed` is such a sequence with NaN in its gap. A network gives the logits of every step at once:

    one-way RNN         P(x_t | x_1 … x_{t−1})                           Eq. 2.41
    bidirectional RNN   P(x_t | all other steps)                         Eq. 2.43
    NADE                P(x_t | the other steps that are not missing)    a factor of Eq. 2.44

Each predicts x_t from the forward state at t − 1 and, if it has one, the backward state at t + 1,
so it never sees x_t itself (Figure 2.8). The networks are in rnns.py. A model's `fill` runs the
same sweeps on many gaps at once, without rereading the whole sequence at each step: see batched.py.

§2.6.1 gives neither the training details nor the estimators of the scores. Those here are ours.
An `Array` is a NumPy array or a `Tensor`. Given a tensor, NumPy's own functions are differentiated.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, devices
from minigrad.arrays.types import Index


class StepDistribution(Protocol):
    """The distribution of one step given its logits a: for symbols, softmax(a).

    For real numbers it is a Gaussian, and "logits" stands for its means and log-deviations.
    """

    def complete(self, x: Array, a: Array, means: bool = False) -> Array:
        """The step x with its NaN entries drawn, or with `means` set to their means."""

    def log_prob(self, x: Array, a: Array) -> Array:
        """log P(x | a), of those entries of x that are not NaN."""

    def logits(self, outputs: Array) -> Array:
        """The logits for an output layer's values, which only a Gaussian has to convert."""


class StepModel(Protocol):
    """What this file needs of a model. Put it in `eval()` mode to fill or score a gap."""

    bias: nn.Parameter  # of the output layer. It starts at the data's log-frequencies

    @property
    def distribution(self) -> StepDistribution: ...

    def __call__(self, x: Array, lengths: Array | None = None) -> Array:
        """The logits of each step of B sequences x (T, B, D), which have those `lengths` (B,).

        NADE reads a step of NaN as a missing-value token. The result has already been through
        `distribution.logits`.
        """


# ------------------------------------------------------------------------------------ filling a gap

When = TypeVar("When", bound=Index)  # a time t; in batched.py it may be a time for each sequence
Conditional = Callable[[Array, When], Array]  # from a sequence x and a time t to the logits of x_t


def missing_steps(holed: Array) -> list[int]:
    """The times t of the gap, from left to right."""
    return [t for t, step in enumerate(holed) if np.isnan(step).any()]


def predict(model: StepModel, x: Array, t: int) -> Array:
    """The network's logits of x_t. x goes in as a batch of one, and `mg.raw` drops the graph."""
    return mg.raw(model(x[:, None]))[t, 0]


def sweep(
    model: StepModel, x: Array, holed: Array, order: Iterable[When], conditional: Conditional[When]
) -> Array:
    """Visit the steps in `order`, and draw what `holed` lacks of each, given x as it then is."""
    x = x.copy()
    for t in order:
        x[t] = model.distribution.complete(holed[t], conditional(x, t))
    return x


def one_gram(model: StepModel, holed: Array) -> Array:
    """The baseline: draw each missing step from the output bias alone, ignoring all other steps.

    Table 2.6's baseline is a model that has nothing but this bias, the data's log-frequencies. An
    RNN's trained bias has drifted from those, and serves only to start a chain.
    """
    logits = mg.raw(model.distribution.logits(model.bias))
    return sweep(model, holed, holed, missing_steps(holed), lambda x, t: logits)


def one_way(model: StepModel, holed: Array) -> Array:
    """Ancestral sampling in a one-way RNN (Eq. 2.42). It ignores the steps after the gap."""
    return sweep(model, holed, holed, missing_steps(holed), partial(predict, model))


def nade(model: StepModel, holed: Array, order: Sequence[int]) -> Array:
    """Draw each missing step once (Eq. 2.44). `order` is a random permutation of `missing_steps`.

    The steps not yet drawn are still NaN, which this network reads as the missing-value token.
    """
    return sweep(model, holed, holed, order, partial(predict, model))


def gsn(model: StepModel, holed: Array, sweeps: int) -> Array:
    """A Markov chain that erases one step and redraws it from a bidirectional RNN (Eq. 2.43).

    Erasing needs no code, since the prediction of x_t does not read x_t. §2.6.1 leaves the start
    and the order open: we start from the output bias, and go from left to right. (For real-valued
    steps, batched.py starts from the network's predicted means instead.)
    """
    x = one_gram(model, holed)
    for _ in range(sweeps):
        x = sweep(model, x, holed, missing_steps(holed), partial(predict, model))
    return x


def posterior(model: StepModel, x: Array, t: int) -> Array:
    """The logits of Eq. 2.43 from a one-way RNN, by Bayes' rule. Each of the D symbols is tried.

    P(x_t = a | all other steps) ∝ Π_{τ ≥ t} P(x_τ | x_1 … x_{τ−1}), with a in the place of x_t.
    """
    n_symbols = x.shape[1]
    trials = np.repeat(x[:, None], n_symbols, axis=1)  # (T, D, D): a copy of x for each symbol
    trials[t] = devices.module_of(x).eye(n_symbols)  # NumPy's or CuPy's identity matrix
    return mg.raw(model.distribution.log_prob(trials, model(trials)))[t:].sum(axis=0)


def bayesian_mcmc(model: StepModel, holed: Array, sweeps: int) -> Array:
    """Gibbs sampling of the gap in a one-way RNN, for symbols only.

    §2.6.1 only outlines it. We start from `one_way`, and go from left to right. (batched.py picks
    its start from many such fillings, and ends the product in `posterior` soon after the gap.)
    """
    x = one_way(model, holed)
    for _ in range(sweeps):
        x = sweep(model, x, holed, missing_steps(holed), partial(posterior, model))
    return x


# ------------------------------------------------------------------------------------ scoring a gap
# A strategy's score is the log-probability that it fills the gap with the true steps. Table 2.6
# shows minus the score. `truth` is the sequence (T, D) before the gap was cut out of it. A scored
# gap consists of whole steps.


def sweep_score(
    model: StepModel, x: Array, truth: Array, order: Iterable[int], conditional: Conditional[int]
) -> Array:
    """log P(a `sweep` from x draws the true steps): the sum of their log-conditionals.

    From x = `holed`, left to right, with `partial(predict, model)`, it is the score of `one_way`.
    batched.py also calls it on (T, B, D) arrays, and gets a score for each of the B sequences.
    """
    x, total = x.copy(), np.zeros_like(x[0, ..., 0])  # one number, or one for each row of a batch
    for t in order:
        total += mg.raw(model.distribution.log_prob(truth[t], conditional(x, t)))
        x[t] = truth[t]
    return total


def log_mean_exp(log_p: Array) -> Array:
    """The log of the mean probability along the last axis, given log-probabilities."""
    return mg.logsumexp(log_p, axis=-1) - math.log(log_p.shape[-1])


def nade_score(model: StepModel, holed: Array, truth: Array) -> Array:
    """The log of the mean of Eq. 2.44 over all orders of the missing steps."""
    orders = itertools.permutations(missing_steps(holed))
    scores = [sweep_score(model, holed, truth, order, partial(predict, model)) for order in orders]
    return log_mean_exp(np.stack(scores))


def chain_score(
    model: StepModel, chains: list[Array], truth: Array, gap: list[int], rule: Conditional[int]
) -> Array:
    """Estimate the score of `gsn` or `bayesian_mcmc`, by the `rule` of its sweeps.

    That is `partial(predict, model)` for the first, and `partial(posterior, model)` for the second.
    `chains` are independent runs of the strategy, stopped one sweep early. The probability that the
    last sweep draws the true steps at the times `gap` is averaged over them.
    """
    return log_mean_exp(np.stack([sweep_score(model, x, truth, gap, rule) for x in chains]))


# ----------------------------------------------------------------------------------------- training
# A training step is one Adam update of a loss below. The targets x are a batch (T, B, D) of short
# windows cut from the data, padded with NaN beyond their `lengths` (B,). The network reads `seen`,
# which is x itself, except that (not in the paper) a real-valued series is given extra holes.
# Measurements often lack single channels or steps, and the extra holes teach a network to cope.
# A model's `fit`, in recurrent.py, makes `seen` and minimises these losses.


def step_losses(model: StepModel, x: Array, logits: Array) -> Tensor:
    """−log P(x_t | logits) for each step (T, B), divided by the number of steps that aren't NaN."""
    count = (~np.isnan(x).all(axis=-1)).astype(x.dtype).sum()
    losses: Tensor = model.distribution.log_prob(x, logits) / -np.maximum(count, 1)
    return losses


def prediction_loss(model: StepModel, x: Array, seen: Array, lengths: Array) -> Array:
    """The mean of −log Eq. 2.41 for a one-way RNN, or of −log Eq. 2.43 for a bidirectional one."""
    return step_losses(model, x, model(Tensor(seen), Tensor(lengths))).sum()


def draw_training_gaps(n_steps: int, batch: int, gap: int, spacing: int, device: str) -> Array:
    """Booleans (T, B): the steps to hide from NADE. They lie in `gap` steps of every `spacing`.

    Each such stretch hides its steps at a rate of its own, uniform on [0, 1]. That makes every
    count from 0 to `gap` equally likely, as if `nade` were stopped at a random point of its order.
    The loss weights each hidden step alike, so it favours the early factors of Eq. 2.44.
    """
    rng, xp = mg.random.current(), devices.array_module(device)  # xp is NumPy or CuPy
    t = xp.arange(n_steps)[:, None] + rng.integers(high=spacing, shape=batch, device=device)
    # A rate for each stretch. The random shift of t, and a partial last stretch, can each add one.
    rates = rng.uniform((n_steps // spacing + 2, batch), device=device)
    rates = rates[t // spacing, xp.arange(batch)]  # (T, B)
    hidden: Array = (t % spacing < gap) & (rng.uniform_like(rates) < rates)
    return hidden


def nade_loss(
    model: StepModel, x: Array, seen: Array, lengths: Array, hidden: Array, masked: bool
) -> Array:
    """The mean of −log P(x_t | the other steps that are not `hidden` by `draw_training_gaps`).

    The mean is over all steps, or if `masked` over the missing steps only: those that are NaN in
    the network's input, whether `hidden` or holes of `seen`. We take these to be Table 2.6's
    "NADE" and "NADE masked", of which §2.6.1 says only that their training differs.
    """
    seen = np.where(hidden[..., None], np.nan, seen)
    logits, missing = model(Tensor(seen), Tensor(lengths)), np.isnan(seen.sum(axis=-1))
    if masked:
        return step_losses(model, np.where(missing[..., None], x, np.nan), logits).sum()
    losses = step_losses(model, x, logits)
    # This is losses.sum(), with its two parts named for the training log.
    return optim.sum_parts(missing=(losses * missing).sum(), known=(losses * ~missing).sum())
