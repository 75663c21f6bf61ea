"""The negative phase: ways to get the model's samples during training.

A sampler is called with a model's `AnnealingPath` and the states of a batch of data, and returns
the negative particles (Berglund 2017, §3.6.2). They differ in where their chains start.
"""

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, HostArray, devices
from minigrad.data import check_counts
from minigrad.models.energy.gibbs import Gibbs, Moves

SMALL_MACHINE = 512  # units, up to which chains mix fairly well and tempering is cheap
DEEP_STEPS = 5  # beyond that, with fewer Gibbs steps a deep model grows modes that no chain visits


class CD(mg.Saveable):
    """Contrastive divergence: `k` Gibbs steps from the data. Low in variance, but biased."""

    def __init__(self, k: int = 1):
        check_counts(k=k)
        self.k = k

    def __call__(self, path: Moves, x: Array) -> Array:
        for _ in range(self.k):
            x = path.transition(x, 1.0)
        return x


class PCD(CD):
    """Persistent contrastive divergence: `k` steps from where the last call left the chains.

    It is unbiased only while the chains keep up with the model, so only as the learning rate
    goes to 0. The first batch starts them.
    """

    def __init__(self, k: int = 1, n_chains: int = 100):
        super().__init__(k)
        check_counts(n_chains=n_chains)
        self.n_chains = n_chains
        self.chains: Tensor | None = None

    def _chains(self, data: Array, count: int) -> Array:
        """`count` chains: the stored ones, on the data's device, or else rows of the data."""
        if self.chains is None or self.chains.shape != (count, data.shape[1]):
            return repeated(data, count)
        return _beside(self.chains, data)

    def __call__(self, path: Moves, x: Array) -> Array:
        self.chains = Tensor(super().__call__(path, self._chains(x, self.n_chains)))
        return mg.raw(self.chains)


def hop(path: Gibbs, x: Array, inputs: Array, clamped: Array | None = None) -> Array:
    """An independence Metropolis–Hastings move, which can go from any mode to any other.

    Each chain is offered a state x′ from q, the even mixture of independent units whose components
    have the `inputs` (components, units). It takes that with probability p(x′) q(x) / (p(x) q(x′)).
    Entries where the mask `clamped` is true stay, and q is then conditioned on them.
    """
    rng, units = mg.random.current(), path.units
    if clamped is None:
        offer = units.sample(inputs[rng.integers(len(inputs), len(x), devices.device_of(x))])
    else:
        known = clamped.astype(x.dtype)
        fit = (known * x) @ inputs.T - known @ units.unit_normalizers(inputs).T
        offer = np.where(clamped, x, units.sample(rng.categorical(mg.softmax(fit)) @ inputs))
    normalizers = units.log_normalizer(inputs)

    def log_weight(x: Array) -> Array:
        """log p(x) − log q(x), up to a constant."""
        log_q = mg.logsumexp(x @ inputs.T - normalizers, axis=1) + units.log_measure(x)
        return path.log_density(x) - log_q

    gain = log_weight(offer) - log_weight(x)
    return np.where((np.log(rng.uniform_like(gain)) < gain)[:, None], offer, x)


class Hopping(PCD):
    """PCD in which each chain first tries a `hop` to where a Gibbs step from the batch leads.

    So the chains share themselves rightly among the modes that hold data, even among tight
    clusters, which no short ladder of β's can join. It is the default.
    """

    def __call__(self, path: Moves, x: Array) -> Array:
        if not isinstance(path, Gibbs):
            raise TypeError("hopping needs the path of a Boltzmann machine: use PCD or tempering")
        chains = self._chains(x, self.n_chains)
        if path.n_units <= SMALL_MACHINE // 2:
            chains = hop(path, chains, path.next_input(x))
        else:  # few hops are taken among wide rows, so the chains try in turns, a quarter at a time
            turn = -(-len(chains) // 4)
            hopped = hop(path, chains[:turn], path.next_input(x[: max(turn, 25)]))
            chains = np.concatenate([chains[turn:], hopped])
        self.chains = Tensor(chains)
        return super().__call__(path, x)


class ParallelTempering(PCD):
    """Persistent chains at evenly spaced β from 0 to 1, in which neighbours swap states.

    A state can rise to where the distribution is flat and come back in another mode. Each of the
    `k` rounds is a Gibbs step at every β and then an offer to each pair. The β = 1 chains are
    returned, at about 2·`n_temperatures` times the cost of PCD's.
    """

    def __init__(self, k: int = 1, n_chains: int = 100, n_temperatures: int = 11):
        super().__init__(k, n_chains)
        check_counts(n_temperatures=n_temperatures)
        if n_temperatures < 2:
            raise ValueError("tempering needs at least 2 temperatures")
        self.n_temperatures = n_temperatures
        self.acceptance: Tensor | None = None

    @property
    def swap_rates(self) -> HostArray:
        """The share of recent swaps accepted by each pair, from β = 0 up. Near 0 marks a gap."""
        if self.acceptance is None:
            raise ValueError("there are no swap rates before the sampler has run")
        return self.acceptance.numpy()

    def __call__(self, path: Moves, x: Array) -> Array:
        levels, device = self.n_temperatures, devices.device_of(x)
        x = self._chains(x, levels * self.n_chains)
        betas = devices.array_module(device).linspace(0, 1, levels, dtype=x.dtype)
        betas = np.tile(betas[:, None], (1, self.n_chains))
        for _ in range(self.k):
            x = path.transition(x, betas.reshape(-1)).reshape(levels, self.n_chains, -1)
            rates = np.zeros_like(x, shape=levels - 1)
            for first in range(min(2, levels - 1)):  # even pairs, then odd pairs
                hot, cold = slice(first, -1, 2), slice(first + 1, None, 2)
                gain = _gain(path, x[hot], betas[hot], betas[cold])
                gain += _gain(path, x[cold], betas[cold], betas[hot])
                swap = np.log(mg.random.current().uniform_like(gain)) < gain  # Metropolis's rule
                rates[first::2] = swap.mean(axis=1)
                swap = swap[..., None]
                x[hot], x[cold] = np.where(swap, x[cold], x[hot]), np.where(swap, x[hot], x[cold])
            x = x.reshape(levels * self.n_chains, -1)
            if self.acceptance is not None:  # an average over about the last 50 rounds
                rates = 0.02 * rates + 0.98 * _beside(self.acceptance, rates)
            self.acceptance = Tensor(rates)
        self.chains = Tensor(x)
        return x[-self.n_chains :]


def repeated(rows: Array, count: int) -> Array:
    """`count` rows: the given ones, taken in turn."""
    return np.tile(rows, (-(-count // len(rows)), 1))[:count]


def _beside(stored: Tensor, x: Array) -> Array:
    """`stored` as a raw array with the device and dtype of `x`, in case the model has moved."""
    device = devices.device_of(x)
    moved = (stored.device, stored.dtype) != (device, x.dtype)
    return devices.asarray(mg.raw(stored), device, x.dtype) if moved else mg.raw(stored)


def _gain(path: Moves, x: Array, own: Array, other: Array) -> Array:
    """How much log density each state in `x` gains by moving from its own β to the other."""
    rows = x.reshape(own.size, -1)
    gain = path.log_density(rows, other.reshape(-1)) - path.log_density(rows, own.reshape(-1))
    return gain.reshape(own.shape)


_PERSISTENT = {"pcd": PCD, "hopping": Hopping, "tempering": ParallelTempering}


def choose_sampler(
    own: CD, method: str | CD | None, k: int | None, n_chains: int | None, batch_size: int
) -> CD:
    """The sampler that `method` is or names, or else `own`, with `k` and `n_chains` if given.

    A new one of the same kind as `own` takes over its chains.
    """
    given = {name: n for name, n in {"k": k, "n_chains": n_chains}.items() if n is not None}
    check_counts(**given)
    if method is None or isinstance(method, CD):
        sampler = method or own
    elif method == "cd":
        sampler = CD()
    elif method in _PERSISTENT:
        sampler = _PERSISTENT[method](n_chains=batch_size)
        if isinstance(own, PCD) and type(own) is type(sampler):
            sampler.chains = own.chains
    else:
        raise ValueError(
            f'unknown method {method!r}: use "hopping", "cd", "pcd", "tempering" or a sampler'
        )
    vars(sampler).update({name: n for name, n in given.items() if hasattr(sampler, name)})
    return sampler
