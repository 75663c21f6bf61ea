"""The log partition function, log Z: exactly, by AIS, and by AIS run backwards.

AIS estimates Z without bias, so its estimate of log Z is low on average, and the likelihood that
follows from it flatters the model. The reverse run errs the other way. Trust a figure when the
two agree. (Neal 2001; Salakhutdinov and Murray 2008; Burda, Grosse and Salakhutdinov 2015.)
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeAlias, TypeVar

import numpy as np

import minigrad as mg
from minigrad.arrays import Array, HostArray, Operand, devices
from minigrad.data import check_counts
from minigrad.models.energy.gibbs import AnnealingPath, Moves
from minigrad.optim import step as optim_step

Result = TypeVar("Result")
Schedule: TypeAlias = int | Sequence[float]  # a number of annealing steps, or β's from 0 to 1
CHEAP_UNITS = 20  # up to here, enumeration takes seconds and is the default
CHEAP_UNITS_PER_ROW = 10  # the same, for a sum that each row of data needs for itself
MOST_UNITS = 26  # past here, enumeration is refused
PUBLISHED_STEPS = 14500
# The annealing steps that are tried in turn by default, each with a factor on the number of chains.
RISING_EFFORTS = ((1000, 1), (4000, 1), (4000, 4), (PUBLISHED_STEPS, 4))
_LEAST_EFFECTIVE, _LARGEST_GAP = 20, 0.5


class Estimate(float):
    """A value of log Z. It is a float, and also says how far it can be trusted.

    method:    "exact", "ais" or "reverse_ais".
    stderr:    the standard error, from the spread of the chains. It cannot see a missed mode.
    low, high: 3 standard errors each way, formed before the logarithm, so one can be infinite.
    ess:       the effective number of chains, (Σw)² / Σw². Under about 10, use more steps.
    chains:    each chain's own value of log Z. In expectation these lie below log Z for AIS, and
               above it for reverse AIS from the model's samples.
    states:    where the chains of AIS ended. Weighted by exp(`chains`), they follow the model.
    runs:      the AIS and the reverse estimate, if this one is their confirmed mean.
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
        """Average the chains' estimates of Z, or of 1/Z if they ran in reverse."""
        sign = 1 if method == "ais" else -1
        top = (sign * chains).max()
        weights = np.exp(sign * chains - top)
        self = cls(sign * (top + math.log(weights.mean())))
        self.method, self.chains = method, chains
        self.ess = float(weights.sum() ** 2 / (weights**2).sum())
        spread = weights.std(ddof=1) / weights.mean() if len(chains) > 1 else math.inf
        self.stderr = float(spread / math.sqrt(len(chains)))
        ends = [1 - 3 * self.stderr, 1 + 3 * self.stderr]
        self.low, self.high = sorted(
            self + sign * (math.log(e) if e > 0 else -np.inf) for e in ends
        )
        return self

    def __repr__(self) -> str:
        if self.chains is None:
            return f"{self:.6f} (exact)"
        chains = f"{self.ess:.0f} effective chains of {len(self.chains)}"
        return f"{self:.3f} ± {self.stderr:.3f} ({self.method}, {chains})"


def block_rows(width: int, device: str | None) -> int:
    """How many rows to work on at once, if each needs `width` numbers.

    A CPU is fastest on a block that the allocator reuses. A GPU pays for each kernel launch, so it
    gets the most that leaves room for a few float64 temporaries: 128 MB each.
    """
    return max(1, (2**24 if (device or mg.get_device()) == "gpu" else 2**14) // width)


def replayed(
    step: Callable[..., Result], count: int, jit: bool | None = None
) -> Callable[..., Result]:
    """`step`, replayed as `optim.train` would with that `jit`, if so many calls repay recording."""
    return optim_step.replayed(step, jit if count > 100 else False) or step


def log_sum_over_states(
    log_density: Callable[[Array], Array], n_units: int, device: str | None = None, width: int = 256
) -> Array:
    """log Σ exp(log_density(x)) over all binary x, in float64. It is differentiable.

    `log_density` takes states (m, n_units) and returns (m,), or (..., m) for several sums at once.
    `width` is about how many numbers it needs for each state.
    """
    if n_units > MOST_UNITS:
        raise ValueError(f"cannot enumerate {n_units} binary units: the limit is {MOST_UNITS}")
    arange, rows = devices.array_module(device).arange, block_rows(width, device)

    def part(start: int) -> Array:
        codes = arange(start, min(start + rows, 2**n_units))
        states = ((codes[:, None] >> arange(n_units)) & 1).astype(np.float64)
        return mg.logsumexp(log_density(states), axis=-1)

    return functools.reduce(np.logaddexp, map(part, range(0, 2**n_units, rows)))


def annealing_schedule(steps: int) -> list[float]:
    """`steps` + 1 values of β from 0 to 1.

    14,500 steps give Salakhutdinov and Murray's: 500 up to 0.5, 4,000 up to 0.9, and 10,000 more.
    """
    check_counts(steps=steps)
    knots = [0, 500, 4500, 14500], [0, 0.5, 0.9, 1]
    return [float(beta) for beta in np.interp(np.linspace(0, 14500, steps + 1), *knots)]


def annealed(
    path: Moves, x: Array, betas: Sequence[float], label: str | None = None, jit: bool | None = None
) -> tuple[Array, HostArray]:
    """Carry samples of the first β to the last. Returns their states and their log weights.

    The mean weight estimates Z_last / Z_first. With a `label` it shows a progress bar.
    """

    def anneal(x: Array, total: Array, before: Operand, after: Operand) -> tuple[Array, Array]:
        gain = path.log_density(x, after) - path.log_density(x, before)
        return path.transition(x, after), total + gain

    step = replayed(anneal, len(betas), jit)
    total: Array = np.zeros_like(x[:, 0], dtype=np.float64)
    for before, after in shown(list(itertools.pairwise(betas)), label):
        x, total = step(x, total, before, after)
    return x, mg.Tensor(total).numpy()


def shown(items: Sequence[Result], label: str | None) -> Iterable[Result]:
    """`items`, with a progress bar if there is a `label`."""
    if label is None:
        return items
    from tqdm import tqdm

    bar: Iterable[Result] = tqdm(items, label, leave=False, mininterval=0.5)
    return bar


def _betas(steps: Schedule) -> Sequence[float]:
    if not isinstance(steps, Iterable):
        return annealing_schedule(steps)
    betas = [float(beta) for beta in np.asarray(steps)]
    if betas[:1] != [0] or betas[-1] != 1 or not (np.diff(betas) >= 0).all():
        raise ValueError("a schedule of β must rise from 0 to 1")
    return betas


def ais(
    path: AnnealingPath,
    n_chains: int = 100,
    steps: Schedule = PUBLISHED_STEPS,
    progress: bool = False,
    jit: bool | None = None,
) -> Estimate:
    """Annealed importance sampling. `steps` is their number, or your own β's from 0 to 1.

    A path of your own is replayed only with `jit=True`, as in `optim.train`.
    """
    check_counts(n_chains=n_chains)
    betas, label = _betas(steps), "AIS" if progress else None
    states, weights = annealed(path, path.sample_base(n_chains), betas, label, jit)
    estimate = Estimate.from_chains(float(path.log_base_partition()) + weights, "ais")
    estimate.states = mg.Tensor(states).numpy()
    return estimate


def reverse_ais(
    path: AnnealingPath,
    start: Array,
    steps: Schedule = PUBLISHED_STEPS,
    progress: bool = False,
    jit: bool | None = None,
) -> Estimate:
    """AIS from the model to the base, with a chain for each row of `start`.

    It estimates 1/Z without bias if those rows are samples of the model. Held-out data are the
    usual stand-in, and they reveal modes that the forward run never finds.
    """
    _, weights = annealed(
        path, start, _betas(steps)[::-1], "reverse AIS" if progress else None, jit
    )
    return Estimate.from_chains(float(path.log_base_partition()) - weights, "reverse_ais")


Run: TypeAlias = Callable[[Schedule, int, Estimate | None], Estimate]


def confirmed(forwards: Run, backwards: Run, efforts: Sequence[tuple[Schedule, int]]) -> Estimate:
    """log Z from the first of the `efforts`, steps and chains, at which it can be trusted.

    `forwards(steps, n_chains, earlier)` runs AIS, and may learn from the `earlier` AIS run, and
    `backwards` likewise runs reverse AIS. Each must have 20 effective chains, or half of fewer
    than 40, and they must agree to half a nat. They err in opposite directions, so the result is
    halfway between them.
    """
    forward = None
    for steps, n_chains in efforts:
        forward, reverse = forwards(steps, n_chains, forward), backwards(steps, n_chains, forward)
        gap = abs(forward - reverse)
        least = min(_LEAST_EFFECTIVE, max(n_chains / 2, 5))
        if min(forward.ess, reverse.ess) >= least and gap <= _LARGEST_GAP:
            middle = Estimate((forward + reverse) / 2)
            middle.method, middle.runs = "ais", (forward, reverse)
            middle.chains, middle.ess = forward.chains, forward.ess
            middle.stderr = math.hypot(forward.stderr, reverse.stderr, gap) / 2
            middle.low, middle.high = min(forward.low, reverse.low), max(forward.high, reverse.high)
            return middle
    raise RuntimeError(
        f"log Z cannot be trusted: after {len(_betas(steps)) - 1} steps the estimates are "
        f"{forward!r} and {reverse!r}. Call log_partition with more steps or n_chains, or with "
        'method="ais" for an unchecked figure, and pass the result as log_z='
    )
