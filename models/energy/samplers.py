"""The negative phase: drawing samples of the model during training (Berglund 2017, §3.6.2).

The gradient of Eq. 3.70 needs samples of the model, the negative particles. They come from Markov
chains, x_{t+1} ~ T(· | x_t). For an RBM, T is one block Gibbs step (Eqs. 3.71 and 3.72). The
samplers differ in where their chains start, and in what else they do to mix between modes.

Each training step calls `sampler(path, x)` once, and gets back the particles, (chains, units).
`x` is the batch of data as chain states, (rows, units). `path` is the model (see gibbs.py), as a
family p_β that runs from a simple distribution at inverse temperature β = 0 to the model at β = 1:

    path.transition(x, β)     one step of T for each row, which leaves p_β invariant
    path.log_density(x, β)    log p_β(x) for each row, up to a constant

For an RBM, p_β(v, h) ∝ p_1^β · p_0^(1−β), where p_0 has independent units with the data's means.
β is a number, or one for each row, and by default 1. A state holds only the units that a chain
keeps, such as an RBM's visible ones. The others are summed out, so at β = 1 the log density is
minus the free energy. The type `Moves` has those two methods. `Gibbs` adds what hopping needs: the
kept `units`' type, their number `n_units`, and `next_input`.

Nothing here is differentiated. State that outlives a call is wrapped in a `Tensor`, so that it is
saved with the model, and `mg.raw` unwraps it. `mg.softmax` and its kin map arrays to arrays.
"""

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, HostArray, devices
from minigrad.data import check_counts
from minigrad.models.energy.gibbs import Gibbs, Moves


class CD(mg.Saveable):
    """Contrastive divergence, CD-k: `k` Gibbs steps from the data. Low in variance, but biased."""

    def __init__(self, k: int = 1):
        check_counts(k=k)  # refuses anything but a positive integer
        self.k = k

    def __call__(self, path: Moves, x: Array) -> Array:
        for _ in range(self.k):
            x = path.transition(x, 1.0)
        return x


class PCD(CD):
    """Persistent contrastive divergence: `k` Gibbs steps from the previous call's particles.

    The `n_chains` chains start at the first batch. The text calls PCD unbiased, but that holds
    only while the chains keep up with the changing model, so only as the learning rate goes to 0.
    """

    def __init__(self, k: int = 1, n_chains: int = 100):
        super().__init__(k)
        check_counts(n_chains=n_chains)
        self.n_chains = n_chains
        self.chains: Tensor | None = None

    def __call__(self, path: Moves, x: Array) -> Array:
        self.chains = Tensor(super().__call__(path, self._current_chains(x, self.n_chains)))
        return mg.raw(self.chains)

    def _current_chains(self, batch: Array, count: int) -> Array:
        """The stored chains, (count, units). If there are none of that shape, rows of the batch."""
        if self.chains is None or self.chains.shape != (count, batch.shape[1]):
            return repeated(batch, count)
        return _like(self.chains, batch)


class ParallelTempering(PCD):
    """PCD at evenly spaced β from 0 to 1, with swaps between neighbouring β's. Not in the text.

    A state can be swapped towards β = 0, where chains mix well, and come back in another mode. Each
    of `k` rounds takes a Gibbs step at every β. It then proposes to swap the states x and x′ of
    each pair of neighbours β and β′, and accepts by Metropolis's rule, with probability

        min(1, p_β′(x)·p_β(x′) / (p_β(x)·p_β′(x′))).

    The particles are the `n_chains` chains at β = 1. The cost grows with `n_temperatures`.
    """

    def __init__(self, k: int = 1, n_chains: int = 100, n_temperatures: int = 11):
        super().__init__(k, n_chains)
        check_counts(n_temperatures=n_temperatures)
        if n_temperatures < 2:
            raise ValueError("tempering needs at least 2 temperatures")
        self.n_temperatures = n_temperatures
        self.acceptance: Tensor | None = None  # see `swap_rates`

    def __call__(self, path: Moves, x: Array) -> Array:
        levels, device = self.n_temperatures, devices.device_of(x)
        x = self._current_chains(x, levels * self.n_chains)  # those at β = 0 first
        betas = devices.array_module(device).linspace(0, 1, levels, dtype=x.dtype)  # NumPy or CuPy
        betas = np.tile(betas[:, None], (1, self.n_chains))  # (levels, n_chains)
        for _ in range(self.k):
            x = path.transition(x, betas.reshape(-1)).reshape(levels, self.n_chains, -1)
            rates = np.zeros_like(x, shape=levels - 1)
            # The pairs (0, 1), (2, 3), …, and then, if there are any, (1, 2), (3, 4), …
            for first in range(min(2, levels - 1)):
                hot, cold = slice(first, -1, 2), slice(first + 1, None, 2)  # lower β, higher β
                log_ratio = _log_ratio(path, x[hot], betas[hot], betas[cold])
                log_ratio += _log_ratio(path, x[cold], betas[cold], betas[hot])
                swap = np.log(mg.random.current().uniform_like(log_ratio)) < log_ratio
                rates[first::2] = swap.mean(axis=1)
                swap = swap[..., None]
                x[hot], x[cold] = np.where(swap, x[cold], x[hot]), np.where(swap, x[hot], x[cold])
            x = x.reshape(levels * self.n_chains, -1)
            if self.acceptance is not None:  # a moving average over about the last 50 rounds
                rates = 0.02 * rates + 0.98 * _like(self.acceptance, rates)
            self.acceptance = Tensor(rates)
        self.chains = Tensor(x)
        return x[-self.n_chains :]

    @property
    def swap_rates(self) -> HostArray:
        """The fraction of recent swaps that each pair of neighbours accepted, from β = 0 up.

        A rate near 0 means that states do not get past that pair: use more temperatures.
        """
        if self.acceptance is None:
            raise ValueError("there are no swap rates before the sampler has run")
        return self.acceptance.numpy()


def _log_ratio(path: Moves, x: Array, old: Array, new: Array) -> Array:
    """log p_new(x) − log p_old(x), for states (pairs, chains, units) and β's (pairs, chains)."""
    rows = x.reshape(old.size, -1)
    change = path.log_density(rows, new.reshape(-1)) - path.log_density(rows, old.reshape(-1))
    return change.reshape(old.shape)


class Hopping(PCD):
    """PCD in which each chain first tries a `hop` to a state near the data. Not in the text.

    The proposal has a component for each row v of the batch: P(· | h), for one h ~ P(h | v). So the
    chains reach the modes that hold data in the model's own proportions, even tight clusters that
    tempering with a few β's cannot connect. It is the default sampler. If a state has over 256
    units, the chains take turns: a quarter of them try in each call. At MNIST's size hardly
    any hop is accepted.
    """

    def __call__(self, path: Moves, x: Array) -> Array:
        if not isinstance(path, Gibbs):
            raise TypeError("hopping needs the path of a Boltzmann machine: use PCD or tempering")
        chains = self._current_chains(x, self.n_chains)
        # For an RBM, `next_input(v)` draws h from P(h | v) and returns hWᵀ + b, P(v | h)'s logits.
        if path.n_units <= 256:
            chains = hop(path, chains, path.next_input(x))
        else:
            # Wide states accept few hops. To save time only the first quarter of the chains try,
            # with a smaller proposal, and then go to the back of the queue. The sizes 256 and
            # 25 are empirical.
            quarter = -(-len(chains) // 4)  # rounded up
            hopped = hop(path, chains[:quarter], path.next_input(x[: max(quarter, 25)]))
            chains = np.concatenate([chains[quarter:], hopped])
        self.chains = Tensor(chains)
        return super().__call__(path, x)


def hop(path: Gibbs, x: Array, inputs: Array, clamped: Array | None = None) -> Array:
    """An independence Metropolis–Hastings move of the chains `x`, from any mode to any other.

    The proposal q is an equal mixture of distributions with independent units, one for each row a
    of `inputs`, (components, units). It holds their natural parameters: logits, for binary units.
    Each chain draws x′ from q, and moves there with probability min(1, p(x′)·q(x) / (p(x)·q(x′))),
    where p is the model.

    Imputation passes a boolean mask, `clamped`, of entries to keep. q is then conditioned on them.
    """
    # log q_a(x) = a·x + log_measure(x) − log_normalizer(a). For binary `units` (units.py) the
    # second term is 0, and the third is the sum of `unit_normalizers(a)` = softplus(a).
    rng, units = mg.random.current(), path.units
    if clamped is None:
        chosen = rng.integers(high=len(inputs), shape=len(x), device=devices.device_of(x))
        proposal = units.sample(inputs[chosen])
    else:  # draw the component, as a one-hot row, from its posterior given the clamped entries
        known = clamped.astype(x.dtype)
        log_likelihoods = (known * x) @ inputs.T - known @ units.unit_normalizers(inputs).T
        component = rng.categorical(mg.softmax(log_likelihoods))
        proposal = np.where(clamped, x, units.sample(component @ inputs))
    normalizers = units.log_normalizer(inputs)

    def log_weight(x: Array) -> Array:
        """log p(x) − log q(x) for each row, up to a constant.

        Conditioning would divide q by q(the clamped entries), which is the same for x and x′.
        """
        log_q = mg.logsumexp(x @ inputs.T - normalizers, axis=1) + units.log_measure(x)
        return path.log_density(x) - log_q

    log_ratio = log_weight(proposal) - log_weight(x)
    accepted = np.log(rng.uniform_like(log_ratio)) < log_ratio
    return np.where(accepted[:, None], proposal, x)


def repeated(rows: Array, count: int) -> Array:
    """The first `count` rows of `rows`, which are repeated in a cycle if there are too few."""
    return np.tile(rows, (-(-count // len(rows)), 1))[:count]


def _like(stored: Tensor, x: Array) -> Array:
    """`stored` as a plain array with the device and dtype of `x`, in case the model has moved."""
    device = devices.device_of(x)
    moved = (stored.device, stored.dtype) != (device, x.dtype)
    return devices.asarray(mg.raw(stored), device, x.dtype) if moved else mg.raw(stored)


# ------------------------------------------------------------------------------- samplers by name

_PERSISTENT = {"pcd": PCD, "hopping": Hopping, "tempering": ParallelTempering}


def choose_sampler(
    own: CD, method: str | CD | None, k: int | None, n_chains: int | None, batch_size: int
) -> CD:
    """The sampler for a `fit`: `method`, or a new one of that name, or else the model's `own`.

    `k` is set on it if given, and so is `n_chains` on a persistent one. A new persistent sampler
    has `batch_size` chains by default, and is handed the chains of an `own` of its class.
    `_current_chains` starts them afresh if their number has changed.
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
