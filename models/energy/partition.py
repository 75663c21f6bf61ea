"""The log partition function, log Z: by enumeration, by AIS, and by reverse AIS.

A model gives only an unnormalised density f(x), and Z = Σ_x f(x) (Berglund 2017, Eq. 2.2). Annealed
importance sampling (AIS; Neal 2001; Salakhutdinov and Murray 2008) passes through unnormalised
densities f_β, from a base f_0 whose Z_0 is known to the model f_1 = f. For 0 = β_0 ≤ … ≤ β_K = 1,

    x_0 ~ f_0 / Z_0        x_k ~ T_{β_k}(· | x_{k−1})
    w = Π_{k=1..K} f_{β_k}(x_{k−1}) / f_{β_{k−1}}(x_{k−1})

gives a weight with E[w] = Z / Z_0, if each Markov transition T_β leaves f_β invariant. The `path`
argument of the functions below supplies these parts (see gibbs.py). States have a row per chain.

    path.log_density(x, β)    log f_β(x)            path.sample_base(n)          n draws of x_0
    path.transition(x, β)     a draw from T_β       path.log_base_partition()    log Z_0

For an RBM, x is the visible vector, and f(x) = Σ_h exp(−E(x, h)).
The type `Moves` has the two methods on the left, and `AnnealingPath` all four.

AIS estimates Z without bias, so its log Z is low on average, which flatters the model's likelihood.
Reverse AIS (Burda, Grosse and Salakhutdinov 2015) errs the other way, if it starts from samples of
the model. So if its starting states are close to such samples, agreement with AIS is good evidence.
A model's `log_partition` (inference.py) chooses the method and makes that comparison.

An `Array` is a NumPy array or a `Tensor`. Given a tensor, NumPy's own functions are differentiated.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeAlias

import numpy as np

import minigrad as mg
from minigrad.arrays import Array, HostArray, Operand, devices
from minigrad.data import check_counts
from minigrad.models.energy.gibbs import AnnealingPath, Moves, block_rows, replayed, shown

Schedule: TypeAlias = int | Sequence[float]  # the number of annealing steps K, or β_0, …, β_K
PUBLISHED_STEPS = 14500  # Salakhutdinov and Murray's K
MOST_UNITS = 26  # the most binary units whose states can be enumerated


def annealed(
    path: Moves, x: Array, betas: Sequence[float], label: str | None = None, jit: bool | None = None
) -> tuple[Array, HostArray]:
    """Carry samples `x` of the first β through all `betas`. Return the final states and log w.

    The mean of w estimates Z_last / Z_first. With a `label`, it shows a progress bar.
    """

    def anneal(x: Array, log_w: Array, before: Operand, after: Operand) -> tuple[Array, Array]:
        log_ratio = path.log_density(x, after) - path.log_density(x, before)  # before x moves
        return path.transition(x, after), log_w + log_ratio

    step = replayed(anneal, len(betas), jit)  # the same function, faster in a run of over 100 steps
    log_w: Array = np.zeros_like(x[:, 0], dtype=np.float64)  # (chains,)
    for before, after in shown(list(itertools.pairwise(betas)), label):  # `shown` draws the bar
        x, log_w = step(x, log_w, before, after)
    return x, mg.Tensor(log_w).numpy()  # a NumPy array, even on a GPU


def ais(
    path: AnnealingPath,
    n_chains: int = 100,
    steps: Schedule = PUBLISHED_STEPS,
    progress: bool = False,
    jit: bool | None = None,
) -> "Estimate":
    """Annealed importance sampling: log Z ≈ log Z_0 + log mean(w), over `n_chains` chains.

    `steps` is the number of annealing steps, or your own β's from 0 to 1. In a long run, a
    built-in path's step is recorded once and replayed by `mg.jit`, which changes no number. A path
    of your own is replayed only with `jit=True`, and none with `jit=False`. A path counts as yours
    if it runs any code from outside the library, such as an override. To be replayed, it must draw
    from `mg.random`, and not branch on values.
    """
    check_counts(n_chains=n_chains)  # refuses anything but a positive integer
    betas, label = _betas(steps), "AIS" if progress else None
    states, log_w = annealed(path, path.sample_base(n_chains), betas, label, jit)
    estimate = Estimate.from_chains(float(path.log_base_partition()) + log_w, "ais")
    estimate.states = mg.Tensor(states).numpy()
    return estimate


def reverse_ais(
    path: AnnealingPath,
    start: Array,
    steps: Schedule = PUBLISHED_STEPS,
    progress: bool = False,
    jit: bool | None = None,
) -> "Estimate":
    """AIS from β = 1 down to 0, a chain for each row of `start`: log Z ≈ log Z_0 − log mean(w).

    It estimates 1/Z without bias if those rows are samples of the model. Held-out data are the
    usual substitute, and they reveal modes that the forward run never finds.
    """
    betas, label = _betas(steps)[::-1], "reverse AIS" if progress else None
    _, log_w = annealed(path, start, betas, label, jit)
    return Estimate.from_chains(float(path.log_base_partition()) - log_w, "reverse_ais")


def annealing_schedule(steps: int) -> list[float]:
    """`steps` + 1 values of β from 0 to 1, which lie closer together near 1.

    14,500 steps give Salakhutdinov and Murray's schedule: 500 even steps up to 0.5, 4,000 up to
    0.9, and 10,000 up to 1. Other counts keep those proportions.
    """
    check_counts(steps=steps)
    knots = [0, 500, 4500, 14500], [0, 0.5, 0.9, 1]
    return [float(beta) for beta in np.interp(np.linspace(0, 14500, steps + 1), *knots)]


def _betas(steps: Schedule) -> Sequence[float]:
    """β_0, …, β_K, from either form of `Schedule`."""
    if not isinstance(steps, Iterable):
        return annealing_schedule(steps)
    betas = [float(beta) for beta in np.asarray(steps)]
    if betas[:1] != [0] or betas[-1] != 1 or not (np.diff(betas) >= 0).all():
        raise ValueError("a schedule of β must rise from 0 to 1")
    return betas


def log_sum_over_states(
    log_density: Callable[[Array], Array], n_units: int, device: str | None = None, width: int = 256
) -> Array:
    """The exact log Z = log Σ_x exp(log_density(x)) over all binary x. It is differentiable.

    `log_density` takes float64 states (m, n_units) and returns (m,), or (..., m) for several sums
    at once. `width` is about how many numbers it holds in memory for each state.
    """
    if n_units > MOST_UNITS:
        raise ValueError(f"cannot enumerate {n_units} binary units: the limit is {MOST_UNITS}")
    arange = devices.array_module(device).arange  # NumPy's or CuPy's
    rows = block_rows(width, device)  # how many states to take at once, to bound the memory

    def partial_sum(start: int) -> Array:
        numbers = arange(start, min(start + rows, 2**n_units))
        states = ((numbers[:, None] >> arange(n_units)) & 1).astype(np.float64)  # their bits
        return mg.logsumexp(log_density(states), axis=-1)

    return functools.reduce(np.logaddexp, map(partial_sum, range(0, 2**n_units, rows)))


class Estimate(float):
    """A value of log Z. It is a float, with attributes that say how far it can be trusted.

    method:    "exact", "ais" or "reverse_ais".
    stderr:    the standard error, from the spread of the chains. It cannot see a missed mode.
    low, high: 3 standard errors each way, formed before the logarithm, so they can be infinite.
    ess:       the effective number of chains, (Σw)² / Σw². Under about 10, use more steps.
    chains:    each chain's own value of log Z. In expectation these lie below log Z for AIS, and
               above it for reverse AIS from the model's samples.
    states:    where the chains of AIS ended. Weighted by exp(`chains`), they follow the model.
    runs:      the AIS and the reverse AIS estimate, if `log_partition` made this one as the mean of
               two that agreed. `method`, `chains` and `ess` are then those of AIS, and the error
               covers both runs and their difference.
    """

    method: str = "exact"
    stderr: float = 0.0
    ess: float = math.inf
    chains: HostArray | None = None
    states: HostArray | None = None
    runs: "tuple[Estimate, Estimate] | None" = None
    low: float
    high: float

    def __init__(self, value: float):
        self.low = self.high = float(value)

    @classmethod
    def from_chains(cls, chains: HostArray, method: str) -> Self:
        """Combine the chains' values of log Z, by averaging Z for "ais" and 1/Z in reverse."""
        sign = 1 if method == "ais" else -1
        top = (sign * chains).max()  # subtracted, so that exp cannot overflow
        weights = np.exp(sign * chains - top)
        self = cls(sign * (top + math.log(weights.mean())))
        self.method, self.chains = method, chains
        self.ess = float(weights.sum() ** 2 / (weights**2).sum())
        # To first order, the error of log mean(w) is the relative error of mean(w).
        spread = weights.std(ddof=1) / weights.mean() if len(chains) > 1 else math.inf
        self.stderr = float(spread / math.sqrt(len(chains)))
        factors = [1 - 3 * self.stderr, 1 + 3 * self.stderr]
        self.low, self.high = sorted(
            self + sign * (math.log(factor) if factor > 0 else -np.inf) for factor in factors
        )
        return self

    def __repr__(self) -> str:
        if self.chains is None:
            return f"{self:.6f} (exact)"
        chains = f"{self.ess:.0f} effective chains of {len(self.chains)}"
        return f"{self:.3f} ± {self.stderr:.3f} ({self.method}, {chains})"
