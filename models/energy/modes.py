"""Samples and log Z for a machine with several modes. None of this is in the texts.

Gibbs sampling seldom leaves a mode, and annealing from independent units ends in the mode that is
nearest to them. So sampling has two stages. First, chains that we call *scouts* search for modes,
starting in the data's clusters and from noise (`scout`). Then other chains `hop` among the scouts'
states by Metropolis–Hastings, which gives each mode its probability under the model (`settle`).

For log Z, AIS starts from a mixture that covers those modes (`MixturePath`), and its result is
checked against reverse AIS (`confirmed`). If that check fails, independent units are tried as well.
They suit a machine with one broad mode, such as one of MNIST, far better.
"""

import itertools
import math
from collections.abc import Callable, Sequence, Sized
from typing import TypeAlias

import numpy as np

import minigrad as mg
from minigrad.arrays import Array, Operand, devices
from minigrad.models.clusters import k_means
from minigrad.models.energy.gibbs import Gibbs, replayed
from minigrad.models.energy.partition import PUBLISHED_STEPS, Estimate, Schedule
from minigrad.models.energy.samplers import hop

N_SCOUTS = 128  # this many start in the data's clusters, and as many again from noise
_STEPS_PER_HOP = 4
_MOST_COMPONENTS = 32  # of a `MixturePath`
# The default `efforts` of `confirmed`: the annealing steps, and a factor on the number of chains.
RISING_EFFORTS = ((1000, 1), (4000, 1), (4000, 4), (PUBLISHED_STEPS, 4))
_LEAST_EFFECTIVE_CHAINS = 20
_LARGEST_GAP = 0.5  # in nats, between the forward and the reverse estimate
_LARGEST_GAP_OF_MEANS = 2.0  # between their chains' mean values; on MNIST it is 0.8 to 1.5


def scout(path: Gibbs, starts: Array, steps: int) -> Array:
    """Search for modes by `steps` Gibbs steps, from `starts` and from `N_SCOUTS` random states.

    Returns all their final states. The chains from noise are annealed from the base in which every
    unit's input is 0, each at its own speed. A slow chain tends to find a mode with much
    probability, and a fast one a mode with a wide basin of attraction.
    """
    uniform = path.with_base(np.zeros_like(path.all_means(starts[:1])[0]))
    x: Array = np.concatenate([starts, uniform.sample_base(N_SCOUTS)])
    lengths = np.r_[np.ones(len(starts)), np.geomspace(1, steps, N_SCOUTS)]
    durations = devices.asarray(lengths, devices.device_of(x), x.dtype)

    def anneal(x: Array, step: int) -> Array:
        # β rises as a cube, to linger near 0: large weights trap a chain while β is still small.
        return uniform.transition(x, np.minimum(step / durations, 1) ** 3)

    move = replayed(anneal, steps)
    for step in range(1, steps + 1):
        x = move(x, step)
    return x


def settle(path: Gibbs, x: Array, scouts: Array, steps: int) -> Array:
    """Run the chains `x` for `steps` Gibbs steps, with a `hop` before every fourth.

    The hops propose states near `scouts`, the result of `scout`. Returns the final states.
    """
    inputs = path.next_input(scouts)
    jump = replayed(lambda x: hop(path, x, inputs), steps // _STEPS_PER_HOP)
    move = replayed(path.transition, steps)
    for step in range(steps):
        x = move(jump(x) if step % _STEPS_PER_HOP == 0 else x)
    return x


class MixturePath:
    """An `AnnealingPath` to a machine, from a mixture that k-means fits to the machine's `states`.

    Component c has the weight π_c, and a density q_c in which all the machine's units y are
    independent. A chain's state is the machine's own state, followed by c as a one-hot vector. With
    K components,

        log p_β(y, c) = β·(−E(y) − log K) + (1 − β)·log(π_c·q_c(y)).

    At β = 0 that is the mixture, whose Z is 1. At β = 1, c is uniform and y follows the machine. A
    chain can stay in one mode all the way, and its importance weight then corrects for the
    difference between the mixture's and the machine's probability of that mode.
    """

    def __init__(self, path: Gibbs, states: Array):
        means = mg.Tensor(path.all_means(states)).numpy()
        shares, centres = (
            devices.asarray(array, devices.device_of(states), states.dtype)
            for array in k_means(means, _MOST_COMPONENTS)
        )
        self.path, self.shares, self.inputs = path, shares, path.inputs_for(centres)
        # log(π_c·q_c(y)) = y·inputs[c] + intercepts[c] + log_measure(y). −E(y) has the last too.
        self.intercepts = np.log(shares) - path.with_base(self.inputs).log_base_partition()

    def _split(self, state: Array) -> tuple[Array, Array, Gibbs]:
        """Return the machine's state, the one-hot c, and the path whose base is that component."""
        x, c = state[:, : self.path.n_units], state[:, self.path.n_units :]
        return x, c, self.path.with_base(c @ self.inputs)

    def log_density(self, state: Array, beta: Operand) -> Array:
        x, c, path = self._split(state)
        component_term = (1 - beta) * (c @ self.intercepts) - beta * float(np.log(len(self.shares)))
        return path.log_density(x, beta) + component_term

    def transition(self, state: Array, beta: Operand) -> Array:
        """A Gibbs step: draw y given c, then c given y. `beta` must be the same for all chains."""
        x, _, path = self._split(state)
        y = path.sweep(x, beta)
        posterior = mg.softmax((1 - beta) * (y @ self.inputs.T + self.intercepts))
        return np.hstack([y[:, : self.path.n_units], mg.random.current().categorical(posterior)])

    def sample_base(self, n_chains: int) -> Array:
        c = mg.random.current().categorical(np.tile(self.shares, (n_chains, 1)))
        return np.hstack([self.path.with_base(c @ self.inputs).sample_base(n_chains), c])

    def log_base_partition(self) -> Array:
        return np.zeros_like(self.shares[0])

    def with_components(self, x: Array) -> Array:
        """Turn samples `x` of the machine into samples of p_1, by appending a uniformly drawn c."""
        uniform = np.ones_like(x, shape=(len(x), len(self.shares)))
        return np.hstack([x, mg.random.current().categorical(uniform)])


Run: TypeAlias = Callable[[str, Schedule, int, Estimate | None], Estimate]


def confirmed(
    forwards: Run, backwards: Run, efforts: Sequence[tuple[Schedule, int]], bases: Sequence[str]
) -> Estimate:
    """Run AIS and reverse AIS at each of the `efforts` until they agree, and return their mean.

    An effort is a pair (steps, n_chains). `forwards(base, steps, n_chains, earlier)` runs AIS, and
    `backwards` runs reverse AIS. `earlier` is the latest AIS estimate from the first of the `bases`
    or None, and a run may start from its final states.

    Each run must have 20 effective chains (or half of `n_chains` if that is fewer, but at least 5),
    and the two must agree to half a nat. They err in opposite directions, so the result is halfway
    between them. Where the first base fails, a second is tried at the same effort, and accepted
    only if there is no sign that it `_misses_a_mode`. If nothing is enough, it raises a
    RuntimeError.
    """
    earlier, latest = None, {}
    for (steps, n_chains), base in itertools.product(efforts, bases):
        forward, reverse = (run(base, steps, n_chains, earlier) for run in (forwards, backwards))
        latest[base] = f"{forward!r} and {reverse!r} from base={base!r}"
        if earlier is None or base == bases[0]:
            earlier = forward
        elif _misses_a_mode(forward, reverse, earlier):
            latest[base] += ", which seems to miss a mode"
            continue
        gap = abs(forward - reverse)
        least = min(_LEAST_EFFECTIVE_CHAINS, max(n_chains / 2, 5))
        if min(forward.ess, reverse.ess) >= least and gap <= _LARGEST_GAP:
            middle = Estimate((forward + reverse) / 2)
            middle.method, middle.runs = "ais", (forward, reverse)
            middle.chains, middle.ess = forward.chains, forward.ess
            middle.stderr = math.hypot(forward.stderr, reverse.stderr, gap) / 2
            middle.low, middle.high = min(forward.low, reverse.low), max(forward.high, reverse.high)
            return middle
    n_steps = len(steps) - 1 if isinstance(steps, Sized) else steps
    raise RuntimeError(
        f"log Z cannot be trusted: after {n_steps} steps the estimates are "
        f"{', and '.join(latest.values())}. Call log_partition with more steps or n_chains, or "
        'with method="ais" for an unchecked figure, and pass the result as log_z='
    )


def _misses_a_mode(forward: Estimate, reverse: Estimate, other_forward: Estimate) -> bool:
    """Whether two runs from one base may have left a mode out, even if they agree.

    AIS errs low, so a run from another base that lies far above them has found more. And a reverse
    chain that starts in a mode which this base cannot reach gives a log Z that is far too high. It
    has no weight in the estimate, but it does raise the plain mean of the chains' values.
    """
    assert forward.chains is not None and reverse.chains is not None
    gap_of_means = float(reverse.chains.mean() - forward.chains.mean())
    return other_forward - reverse > _LARGEST_GAP or gap_of_means > _LARGEST_GAP_OF_MEANS
