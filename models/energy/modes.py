"""Finding a machine's modes, and annealing from a mixture that covers them.

Gibbs sampling seldom leaves a mode, and annealing from independent units ends in the mode that is
nearest to them. So samples and log Z are both made in two stages. First, *scouts* look for modes:
they are chains that start in the data's clusters and from noise. Then other chains `hop` among the
scouts' states, which gives each mode its weight under the model.
"""

import numpy as np

import minigrad as mg
from minigrad.arrays import Array, Operand, devices
from minigrad.models.clusters import k_means
from minigrad.models.energy.gibbs import Gibbs
from minigrad.models.energy.partition import replayed
from minigrad.models.energy.samplers import hop

N_SCOUTS = 128  # of each kind
_STEPS_PER_HOP = 4
_MOST_COMPONENTS = 32


def scout(path: Gibbs, starts: Array, steps: int) -> Array:
    """The states, after so many Gibbs steps, of chains from `starts` and of chains from noise.

    The latter are annealed from uniform noise, each at its own speed: a slow chain finds a mode
    with much probability, and a fast one finds a mode with a wide basin.
    """
    uniform = path.with_base(np.zeros_like(path.all_means(starts[:1])[0]))
    x: Array = np.concatenate([starts, uniform.sample_base(N_SCOUTS)])
    lengths = np.r_[np.ones(len(starts)), np.geomspace(1, steps, N_SCOUTS)]
    durations = devices.asarray(lengths, devices.device_of(x), x.dtype)

    def anneal(x: Array, step: int) -> Array:
        # β rises as a cube, since large weights freeze a chain while β is still small.
        return uniform.transition(x, np.minimum(step / durations, 1) ** 3)

    move = replayed(anneal, steps)
    for step in range(1, steps + 1):
        x = move(x, step)
    return x


def settle(path: Gibbs, x: Array, scouts: Array, steps: int) -> Array:
    """The chains `x` after so many Gibbs steps, with a hop to the `scouts` before every fourth."""
    inputs = path.next_input(scouts)
    jump = replayed(lambda x: hop(path, x, inputs), steps // _STEPS_PER_HOP)
    move = replayed(path.transition, steps)
    for step in range(steps):
        x = move(jump(x) if step % _STEPS_PER_HOP == 0 else x)
    return x


class MixturePath:
    """An `AnnealingPath` to a machine from a mixture of independent units, fitted to `states`.

    Component c has the weight π_c and the density q_c over all units y. A chain's state is the
    machine's own, followed by c as a one-hot vector. With K components,

        log p_β(y, c) = β·(−E(y) − log K) + (1 − β)·log(π_c·q_c(y)).

    At β = 0 that is the mixture, whose Z is 1. At β = 1, c is uniform and y follows the machine.
    A chain can stay in one mode all the way, and its weight then corrects that mode's share.
    """

    def __init__(self, path: Gibbs, states: Array):
        means = mg.Tensor(path.all_means(states)).numpy()
        shares, centres = (
            devices.asarray(array, devices.device_of(states), states.dtype)
            for array in k_means(means, _MOST_COMPONENTS)
        )
        self.path, self.shares, self.inputs = path, shares, path.inputs_for(centres)
        # log(π_c·q_c(y)) is y·inputs[c] + intercepts[c], plus a term in y that −E(y) has too.
        self.intercepts = np.log(shares) - path.with_base(self.inputs).log_base_partition()

    def _split(self, state: Array) -> tuple[Array, Array, Gibbs]:
        """The machine's state, the component, and the path from that component alone."""
        x, c = state[:, : self.path.n_units], state[:, self.path.n_units :]
        return x, c, self.path.with_base(c @ self.inputs)

    def log_density(self, state: Array, beta: Operand) -> Array:
        x, c, path = self._split(state)
        of_c = (1 - beta) * (c @ self.intercepts) - beta * float(np.log(len(self.shares)))
        return path.log_density(x, beta) + of_c

    def transition(self, state: Array, beta: Operand) -> Array:
        """Draw the units given c, and then c given the units. All chains have the same β."""
        x, _, path = self._split(state)
        y = path.sweep(x, beta)
        odds = mg.softmax((1 - beta) * (y @ self.inputs.T + self.intercepts))
        return np.hstack([y[:, : self.path.n_units], mg.random.current().categorical(odds)])

    def sample_base(self, n_chains: int) -> Array:
        c = mg.random.current().categorical(np.tile(self.shares, (n_chains, 1)))
        return np.hstack([self.path.with_base(c @ self.inputs).sample_base(n_chains), c])

    def log_base_partition(self) -> Array:
        return np.zeros_like(self.shares[0])

    def with_components(self, x: Array) -> Array:
        """States at β = 1, from samples `x` of the machine."""
        uniform = np.ones_like(x, shape=(len(x), len(self.shares)))
        return np.hstack([x, mg.random.current().categorical(uniform)])
