"""Gibbs sampling, and the one interface through which samplers and estimators use a model.

Tempering and AIS need more than the model: they need a *path* of distributions p_β, which leads
from a simple base distribution at inverse temperature β = 0 to the model at β = 1. Here the base
has independent units, and the energy of p_β is (1 − β)·E_base + β·E_model. `Block.tempered`
describes the one exception.

A unit's *input* is its bias plus the weighted sum of its neighbours. States are plain arrays, not
tensors, with one row per chain.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

import minigrad as mg
from minigrad.arrays import Array, Operand
from minigrad.models.energy.units import Binary, Units
from minigrad.optim import step as optim_step

Result = TypeVar("Result")


class Moves(Protocol):
    """What a sampler needs of a model. `x` is (chains, units), and `beta` a number or (chains,)."""

    def log_density(self, x: Array, beta: Operand) -> Array:
        """The unnormalised log density, log p_β(x) + log Z_β, for each row."""

    def transition(self, x: Array, beta: Operand) -> Array:
        """New states, by a random move that leaves p_β invariant. It must not write into `x`."""


class AnnealingPath(Moves, Protocol):
    """What AIS needs of a model: the `Moves`, and the base distribution p_0.

    Any object with these four methods will do, so an energy model of your own can be one.
    """

    def sample_base(self, n_chains: int) -> Array:
        """Exact samples of p_0, (n_chains, units)."""

    def log_base_partition(self) -> Array:
        """log Z_0, the logarithm of the sum of exp(log_density(x, 0)) over all states."""


def _is_model(beta: Operand) -> bool:
    """Whether β is the plain number 1, so that mixing in the base distribution can be skipped."""
    return isinstance(beta, int | float) and beta == 1


def _temper(model: Array, base: Array, beta: Operand) -> Array:
    """(1 − β)·base + β·model, where `model` is (chains,) or (chains, units)."""
    if _is_model(beta):
        return model
    beta = _column(beta) if model.ndim == 2 else beta
    return beta * model + (1 - beta) * base


def _dot(x: Array, bias: Array) -> Array:
    """x·bias for each row of `x`, where `bias` is (units,) or (chains, units)."""
    return x @ bias if bias.ndim == 1 else (x * bias).sum(axis=1)


def _column(beta: Operand) -> Operand:
    """β as a number or as (chains, 1), so that it broadcasts against states."""
    return beta if isinstance(beta, int | float) else beta.reshape(-1, 1)


class Block(NamedTuple):
    """A set of units that are independent given the other block, such as a layer of an RBM."""

    units: Units
    bias: Array
    base_bias: Array  # the units' input at β = 0
    coupling: Callable[[Array], Array]  # the input from the other block, given that block's states
    squared: bool = False  # weight the bias by β², as is needed if the other block is Gaussian

    def input(self, other: Array, beta: Operand = 1.0) -> Array:
        """The units' input under p_β, (chains, units), given the `other` block's states."""
        return self.tempered(self.coupling(other) + self.bias, beta)

    def tempered(self, a: Array, beta: Operand) -> Array:
        """The units' input under p_β, β·a + (1 − β)·base_bias, given their input `a` in the model.

        With `squared`, the bias has the weight β² and the base bias 1 − β². The reason is that
        summing Gaussian units out adds ½‖β·their input‖² to the log density. Unless the bias that
        balances this term also shrinks as β², a mode far from the mean vanishes at middling β.
        """
        a = _temper(a, self.base_bias, beta)
        if not self.squared or _is_model(beta):
            return a
        return a - _column(beta * (1 - beta)) * (self.bias - self.base_bias)


class BlockGibbs:
    """The path of a machine with two blocks: an RBM's layers, or a DBM's even and odd layers.

    A chain's state holds only the `kept` block. The `summed` block is summed out of every density.
    `step(x, beta)` is the machine's own Gibbs step. Without it, `transition` draws the summed block
    and then the kept one.
    """

    def __init__(
        self, kept: Block, summed: Block, step: Callable[[Array, Operand], Array] | None = None
    ):
        self.kept, self.summed, self.step = kept, summed, step
        self.units, self.n_units = kept.units, len(kept.bias)

    def next_input(self, x: Array, beta: Operand = 1.0) -> Array:
        """Half a Gibbs step: draw the summed block given `x`, and return the kept one's input."""
        return self.kept.input(self.summed.units.sample(self.summed.input(x, beta)), beta)

    def log_density(self, x: Array, beta: Operand = 1.0) -> Array:
        """The unnormalised log p_β(x) for each row. At β = 1 it is minus the free energy."""
        kept = self.kept
        bias_term = _temper(x @ kept.bias, _dot(x, kept.base_bias), beta)
        kept_term = bias_term + kept.units.log_measure(x)
        return kept_term + self.summed.units.log_normalizer(self.summed.input(x, beta))

    def transition(self, x: Array, beta: Operand = 1.0, clamped: Array | None = None) -> Array:
        """A Gibbs step. Entries where the mask `clamped` is true keep their values."""
        new = self.step(x, beta) if self.step else self.kept.units.sample(self.next_input(x, beta))
        return new if clamped is None else np.where(clamped, x, new)

    def conditional_mean(self, x: Array) -> Array:
        """A Gibbs step that ends with the kept units' means, which are less noisy than a draw."""
        return self.kept.units.mean(self.next_input(x))

    def sample_base(self, n_chains: int) -> Array:
        return self.units.sample(np.broadcast_to(self.kept.base_bias, (n_chains, self.n_units)))

    def log_base_partition(self) -> Array:
        kept, summed = (b.units.log_normalizer(b.base_bias) for b in (self.kept, self.summed))
        return kept + summed

    def enumerable(self) -> tuple[float, Callable[[Array], Array]]:
        """For an exact Z: the size of the smaller binary block, and its unnormalised log density.

        The size is infinite if neither block is binary.
        """
        sizes = [len(b.bias) if b.units.binary else math.inf for b in (self.kept, self.summed)]
        path = self if sizes[0] <= sizes[1] else BlockGibbs(self.summed, self.kept)
        return min(sizes), path.log_density

    # The methods below serve base distributions other than the machine's own. Such a base is given
    # by the input to every unit: the kept block's columns, then the summed block's.

    def with_base(self, inputs: Array) -> "BlockGibbs":
        """The path from the base with those `inputs`: (all units,), or (chains, all units)."""
        kept, summed = self._by_block(inputs)
        return BlockGibbs(
            self.kept._replace(base_bias=kept),
            self.summed._replace(base_bias=summed, squared=False),
        )

    def all_means(self, x: Array) -> Array:
        """The means of all units near the state `x`: the kept block's, then the summed block's."""
        return np.hstack([self.conditional_mean(x), self.summed.units.mean(self.summed.input(x))])

    def inputs_for(self, means: Array) -> Array:
        """The inputs that give independent units those `means`. Both are (..., all units)."""
        kept, summed = self._by_block(means)
        return np.hstack([self.kept.units.input_for(kept), self.summed.units.input_for(summed)])

    def sweep(self, x: Array, beta: Operand) -> Array:
        """A Gibbs step that returns both blocks' states, (chains, all units)."""
        h = self.summed.units.sample(self.summed.input(x, beta))
        return np.hstack([self.kept.units.sample(self.kept.input(h, beta)), h])

    def _by_block(self, values: Array) -> tuple[Array, Array]:
        """Split values for all units into the kept block's columns and the summed block's."""
        return values[..., : self.n_units], values[..., self.n_units :]


class SingleSiteGibbs:
    """The path of a fully connected machine, whose binary units are sampled one at a time.

    The energy is −½ xᵀJx − bᵀx. J is `couplings`, which is symmetric with a zero diagonal, and b is
    `bias`. `base_bias` is the units' input at β = 0. The methods match those of `BlockGibbs`.
    """

    def __init__(self, couplings: Array, bias: Array, base_bias: Array):
        self.couplings, self.bias, self.base_bias = couplings, bias, base_bias
        self.units, self.n_units = Binary(), len(bias)

    def next_input(self, x: Array) -> Array:
        """Each unit's input given all the others, xJ + b, (chains, units)."""
        return x @ self.couplings + self.bias

    def log_density(self, x: Array, beta: Operand = 1.0) -> Array:
        model = ((x @ self.couplings) * x).sum(axis=1) / 2 + x @ self.bias
        return _temper(model, _dot(x, self.base_bias), beta)

    def transition(self, x: Array, beta: Operand = 1.0, clamped: Array | None = None) -> Array:
        """Draw each unit in turn given the others. Entries where `clamped` is true stay fixed."""
        x = x.copy()
        # u < σ(a) is the same as logit(u) < a, so the noise for all units is drawn at once.
        u = mg.random.current().uniform_like(x)
        thresholds = np.log(u / (1 - u))
        for i in range(x.shape[1]):
            a = _temper(x @ self.couplings[i] + self.bias[i], self.base_bias[..., i], beta)
            on = thresholds[:, i] < a
            x[:, i] = on if clamped is None else np.where(clamped[:, i], x[:, i], on)
        return x

    def conditional_mean(self, x: Array) -> Array:
        return self.units.mean(self.next_input(x))

    def sample_base(self, n_chains: int) -> Array:
        return self.units.sample(np.broadcast_to(self.base_bias, (n_chains, self.n_units)))

    def log_base_partition(self) -> Array:
        return self.units.log_normalizer(self.base_bias)

    def enumerable(self) -> tuple[float, Callable[[Array], Array]]:
        return self.n_units, self.log_density

    # Other base distributions, as in `BlockGibbs`. Here a state already holds every unit.

    def with_base(self, inputs: Array) -> "SingleSiteGibbs":
        return SingleSiteGibbs(self.couplings, self.bias, inputs)

    def inputs_for(self, means: Array) -> Array:
        return self.units.input_for(means)

    all_means, sweep = conditional_mean, transition


Gibbs: TypeAlias = BlockGibbs | SingleSiteGibbs


class Clamped:
    """The `Moves` of a path's conditional distribution: entries where `mask` is true stay fixed."""

    def __init__(self, path: Gibbs, mask: Array):
        self.path, self.mask, self.log_density = path, mask, path.log_density

    def transition(self, x: Array, beta: Operand) -> Array:
        copies = len(x) // len(self.mask)  # tempering has a copy of each chain at each β
        return self.path.transition(x, beta, np.tile(self.mask, (copies, 1)))


# ------------------------------------------------------------ helpers for running many steps


def block_rows(width: int, device: str | None) -> int:
    """How many rows to process at once, if each takes `width` numbers of memory.

    A CPU is fastest on small arrays, whose memory the allocator reuses. A GPU pays for each kernel
    launch, so it gets as many rows as make a float64 temporary of 128 MB.
    """
    return max(1, (2**24 if (device or mg.get_device()) == "gpu" else 2**14) // width)


def replayed(
    step: Callable[..., Result], count: int, jit: bool | None = None
) -> Callable[..., Result]:
    """`step` under `mg.jit` if it will be called `count` > 100 times, and otherwise `step` itself.

    Fewer calls do not repay the recording. `jit` means what it does in `optim.train`.
    """
    return optim_step.replayed(step, jit if count > 100 else False) or step


def shown(items: Sequence[Result], label: str | None) -> Iterable[Result]:
    """Iterate over `items`, with a progress bar (needs tqdm) if there is a `label`."""
    if label is None:
        return items
    from tqdm import tqdm

    bar: Iterable[Result] = tqdm(items, label, leave=False, mininterval=0.5)
    return bar
