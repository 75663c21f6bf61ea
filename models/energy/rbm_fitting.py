"""`RBM`: the constructor, input checks and statistics around the equations of rbm.py."""

import math

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array, HostArray
from minigrad.data import check_counts
from minigrad.models.energy.fitting import EnergyModel
from minigrad.models.energy.gibbs import block_rows
from minigrad.models.energy.rbm import RBMEquations
from minigrad.models.energy.units import Kind, as_units, binary_entropy


class RBM(RBMEquations, EnergyModel):
    """The restricted Boltzmann machine, with E(v, h) = −vᵀWh − bᵀv − cᵀh (Berglund 2017, §2.1.2).

    W is `weight`, of shape (n_visible, n_hidden), b is `visible_bias` and c is `hidden_bias`.
    `visible` is "binary", `Categorical(sizes)` for one-hot groups, a unit type of your own, or
    "gaussian". Gaussian units add ½‖v‖² to the energy, and v is then the row of data, centred and
    divided by a learned standard deviation for each column.

    `fit`, `log_partition`, `sample` and `impute` are inherited from `EnergyModel`.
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

    def loss(self, batch: ArrayLike) -> Tensor:
        """The mean free energy of the batch, minus that of the negative particles.

        `sampler` draws the particles by k Gibbs steps: from the batch (CD), or from where the last
        call left them (PCD, hopping, tempering). They are constants, so the gradient lowers the
        energy of the data and raises that of the particles: the two phases of Eq. 3.70. The value
        itself does not measure the fit, and each call moves the chains and the running means.
        """
        v = self._batch(batch)
        with self.rng:
            return super().loss(v)

    def _layers(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        return [self.weight], [self.visible_bias, self.hidden_bias]

    # ------------------------------------------------------------------------ statistics of data

    def transform(self, data: ArrayLike) -> HostArray:
        """The hidden units' means, P(h = 1 | v) = σ(vW + c), of shape (rows, n_hidden)."""
        return self._per_row(lambda v: self.units[1].mean(self._hidden_input(v)), data)

    def free_energy(self, data: ArrayLike) -> Array:
        """F(v) = −log Σ_h exp(−E(v, h)) = −bᵀv − Σ_j softplus(vW + c)_j, for each row.

        An array gives a NumPy array, and a tensor gives a tensor that can be differentiated.
        """
        if isinstance(data, Tensor):
            return self._free_energy(self._batch(data)) + self._log_jacobian()
        return self._per_row(lambda v: self._free_energy(v) + self._log_jacobian(), data)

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
            a, flip = self._hidden_input(v), 1 - 2 * v  # flipping v_i adds ±1 to it
            flipped = hidden.log_normalizer(a[:, None] + flip[..., None] * self.weight)
            gain = flip * self.visible_bias + flipped - hidden.log_normalizer(a)[:, None]
            # gain[:, i] = F(v) − F(v with unit i flipped), so P(v_i | the rest) = σ(−gain[:, i]).
            return -mg.softplus(gain).sum(axis=1)

        return self._per_row(score, data, block_rows(self.weight.size, self.device))

    def mutual_information(self, data: ArrayLike) -> HostArray:
        """The bits, 0 to 1, that each hidden unit carries about a row of `data` (Eq. 3.73).

        It is H(h_j) − H(h_j | v), of shape (n_hidden,). A unit near 0 is useless: always on, always
        off, or a coin toss. A high value does not show that a unit is needed, since copies of one
        unit all score well.
        """
        if not self.units[1].binary:
            raise ValueError("the mutual information needs binary hidden units")
        on = self.transform(data)
        bits = binary_entropy(on.mean(axis=0, dtype=np.float64))
        bits -= binary_entropy(on).mean(axis=0, dtype=np.float64)
        return np.clip(bits / math.log(2), 0, 1)
