"""The restricted Boltzmann machine (Berglund 2017, §2.1.2 and §3.6.2).

    E(v, h) = −vᵀWh − bᵀv − cᵀh        P(v, h) = exp(−E(v, h)) / Z        (Eq. 2.7)

No two units of one layer are joined, so each layer's units are independent given the other layer.
A step of `fit` takes a batch, computes `loss`, differentiates it, and lets SGD move W, b and c
against the gradient. That is first centred: taken as if v and h had their running means subtracted
(centring.py). `fit(data, method="cd", k=1)` is CD-1.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, HostArray, Operand
from minigrad.data import check_counts
from minigrad.models.energy.base import EnergyModel
from minigrad.models.energy.gibbs import Block, BlockGibbs
from minigrad.models.energy.partition import block_rows
from minigrad.models.energy.units import Kind, as_units, binary_entropy


class RBM(EnergyModel):
    """A visible layer v and a hidden layer h, with E(v, h) = −vᵀWh − bᵀv − cᵀh.

    W is `weight`, of shape (n_visible, n_hidden), b is `visible_bias` and c is `hidden_bias`.
    `visible` is "binary", `Categorical(sizes)` for one-hot groups, a unit type of your own, or
    "gaussian". That adds ½‖v‖² to the energy, where v is a row in units of its learned deviations.
    `EnergyModel` has the rest: `fit`, `log_partition`, `sample` and `impute`.
    """

    _learns_sparsely = True

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        visible: Kind = "binary",
        hidden: Kind = "binary",
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        check_counts(n_visible=n_visible, n_hidden=n_hidden)
        units = as_units(visible), as_units(hidden)
        super().__init__((n_visible, n_hidden), units, seed, device, dtype)
        self.n_hidden = n_hidden
        self.weight = self._initial_weight((n_visible, n_hidden), device, dtype)
        self.visible_bias = nn.Parameter(mg.zeros(n_visible, dtype, device))
        self.hidden_bias = nn.Parameter(mg.zeros(n_hidden, dtype, device))

    # -------------------------------------------------------------------------------- equations

    def _hidden_input(self, v: Array) -> Array:
        """vW + c. For binary units, P(h_j = 1 | v) is its sigmoid (Eq. 2.11)."""
        return v @ self.weight + self.hidden_bias

    def _visible_input(self, h: Array) -> Array:
        """hWᵀ + b. For binary units, P(v_i = 1 | h) is its sigmoid (Eq. 2.10)."""
        return h @ self.weight.T + self.visible_bias

    def _free_energy(self, v: Array) -> Tensor:
        """The energy with h summed out, F(v) = −log Σ_h exp(−E(v, h)), so P(v) = exp(−F(v)) / Z.

        For binary units `log_measure` is 0, and F(v) = −bᵀv − Σ_j softplus(vW + c)_j.
        """
        visible, hidden = self.units
        own = self.visible_bias @ v.T + visible.log_measure(v)
        return -(own + hidden.log_normalizer(self._hidden_input(v)))

    def _gibbs_step(self, v: Array, beta: Operand = 1.0) -> Array:
        """Draw h from P(h | v), and then a new v from P(v | h) (Eqs. 3.71 and 3.72).

        At β = 1, as in CD and PCD, `tempered` changes nothing. Tempering and AIS lower β, which
        flattens the distribution.
        """
        visible, hidden = self._blocks()
        h = hidden.units.sample(hidden.tempered(mg.raw(self._hidden_input(v)), beta))
        return visible.units.sample(visible.tempered(mg.raw(self._visible_input(h)), beta))

    def loss(self, batch: ArrayLike) -> Tensor:
        """The mean free energy of the batch, minus that of the model's own samples, the particles.

        `sampler` gets the particles by k Gibbs steps: from the batch (CD), or from where the last
        call left them (PCD, hopping, tempering). They are constants, so the gradient lowers the
        energy of the data and raises that of the particles: the two phases of Eq. 3.70. The value
        itself does not measure the fit, and each call moves the chains and the running means.
        """
        v = self._batch(batch)
        with self.rng, mg.no_grad():
            particles = self.sampler(self.path(), mg.raw(v))
            self._move_offsets([self.units[1].mean(self._hidden_input(v))])  # for centring
        return optim.sum_parts(
            positive_phase=self._free_energy(v).mean() + self._log_volume(),  # 0 unless Gaussian
            negative_phase=-self._free_energy(Tensor(particles)).mean(),
        )

    def path(self) -> BlockGibbs:
        """The distributions from β = 0 to the model at β = 1. Its `transition` is `_gibbs_step`."""
        return BlockGibbs(*self._blocks(), self._gibbs_step)

    def _blocks(self) -> tuple[Block, Block]:
        """Each layer as tempering and AIS see it: units, bias, bias at β = 0, and coupling."""
        w, b, c = map(mg.raw, (self.weight, self.visible_bias, self.hidden_bias))
        gaussian = self.scaler is not None  # then h is uniform at β = 0, which favours no cluster
        base = np.zeros_like(c) if gaussian else self._base_bias(1)
        return (
            Block(self.units[0], b, self._base_bias(0), lambda h: h @ w.T),
            Block(self.units[1], c, base, lambda v: v @ w, squared=gaussian),
        )

    def _layers(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        return [self.weight], [self.visible_bias, self.hidden_bias]

    # ---------------------------------------------------------------------- what it says of data

    def transform(self, data: ArrayLike) -> HostArray:
        """The hidden units' means, P(h = 1 | v) = σ(vW + c)."""
        return self._per_row(lambda v: self.units[1].mean(self._hidden_input(v)), data)

    def free_energy(self, data: ArrayLike) -> Array:
        """F(v) = −log Σ_h exp(−E(v, h)) = −bᵀv − Σ_j softplus(vW + c)_j, for each row.

        An array gives a NumPy array, and a tensor gives a tensor that can be differentiated.
        """
        if isinstance(data, Tensor):
            return self._free_energy(self._batch(data)) + self._log_volume()
        return self._per_row(lambda v: self._free_energy(v) + self._log_volume(), data)

    def log_likelihood(self, data: ArrayLike, log_z: float | None = None) -> HostArray:
        """log P(v) = −F(v) − log Z for each row, in nats. Binary units need rows of 0 and 1.

        It is exact if a binary layer has at most 20 units. Otherwise each call runs AIS, unless it
        is given `log_z` from `log_partition`.
        """
        energies: HostArray = np.asarray(self.free_energy(mg.raw(data)))
        return -energies - self._log_z(log_z)

    def pseudo_log_likelihood(self, data: ArrayLike) -> HostArray:
        """Σ_i log P(v_i | all other visible units) for each row, exactly. It needs no Z."""
        if not self.units[0].binary:
            raise ValueError("the pseudo-likelihood needs binary visible units")
        hidden = self.units[1]

        def score(v: Array) -> Array:
            a, flip = self._hidden_input(v), 1 - 2 * v
            flipped = hidden.log_normalizer(a[:, None] + flip[..., None] * self.weight)
            gain = flip * self.visible_bias + flipped - hidden.log_normalizer(a)[:, None]
            return -mg.softplus(gain).sum(axis=1)  # gain = F(v) − F(v with unit i flipped)

        return self._per_row(score, data, block_rows(self.weight.size, self.device))

    def mutual_information(self, data: ArrayLike) -> HostArray:
        """The bits, 0 to 1, that each hidden unit carries about a row of `data` (Eq. 3.73).

        It is H(h_j) − H(h_j | v). A unit near 0 is useless: always on, always off, or a coin toss.

        It bounds a unit's use from above: identical units all score well.
        """
        if not self.units[1].binary:
            raise ValueError("the mutual information needs binary hidden units")
        on = self.transform(data)
        bits = binary_entropy(on.mean(axis=0, dtype=np.float64))
        bits -= binary_entropy(on).mean(axis=0, dtype=np.float64)
        return np.clip(bits / math.log(2), 0, 1)
