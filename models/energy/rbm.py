"""The restricted Boltzmann machine (Berglund 2017, §2.1.2 and §3.6.2).

Visible units v (the text's x) and hidden units h have the energy and the distribution

    E(v, h) = −vᵀWh − bᵀv − cᵀh        P(v, h) = exp(−E(v, h)) / Z        (Eqs. 2.7 and 2.5)

No two units of one layer are joined, so a layer's units are independent given the other layer. That
lets h be summed out in closed form, and the code works with the resulting free energy F(v).

One training step computes `loss` on a batch, differentiates it, and moves W, b and c against the
gradient by SGD. `RBM.fit(data, method="cd", k=1, gradient="plain")` is the text's CD-1. Not in the
text: by default `fit` uses the `Hopping` sampler (samplers.py), and it centres the gradient and may
add a prior to it (gradients.py). Centring rewrites the gradient as if each unit's mean were
subtracted from the unit. The constructor and input checks are in rbm_fitting.py.

Arrays have one row per example or chain. `mg.raw(x)` is x's plain array, which gets no gradient.

An `Array` is a NumPy array or a `Tensor`. Given a tensor, NumPy's own functions are differentiated.
"""

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, Operand
from minigrad.models.energy.gibbs import Block, BlockGibbs
from minigrad.models.energy.gradients import Offsets
from minigrad.models.energy.samplers import CD
from minigrad.models.energy.units import Units
from minigrad.models.scalers import LearnedScale


class RBMEquations(nn.Module):
    """The equations of an RBM. `RBM` inherits them and creates the attributes below.

    The text has only binary units. So that other types fit the same equations, each layer has a
    `Units` object (units.py), whose methods take the layer's total input a. For binary units:

        mean(a) = σ(a)                         log_normalizer(a) = Σ_j softplus(a_j)
        sample(a) ~ Bernoulli(σ(a))            log_measure(x) = 0
        input_for(p) = logit(p), the inverse of `mean`

    `log_measure` is a term of −E that other types add, such as −½‖x‖² for Gaussian units.
    """

    weight: nn.Parameter  # W, (n_visible, n_hidden)
    visible_bias: nn.Parameter  # b, (n_visible,)
    hidden_bias: nn.Parameter  # c, (n_hidden,)
    units: list[Units]  # the visible layer's type, then the hidden layer's
    sampler: CD  # CD or a subclass, such as PCD (samplers.py); sampler(path, batch) gives particles
    offsets: Offsets  # each layer's mean on the data, which centring and tempering use
    scaler: LearnedScale | None  # for Gaussian visible units, v = (data − mean) / std; else None

    def _hidden_input(self, v: Array) -> Array:
        """vW + c, (rows, n_hidden). For binary units, its sigmoid is P(h = 1 | v) (Eq. 2.11)."""
        return v @ self.weight + self.hidden_bias

    def _visible_input(self, h: Array) -> Array:
        """hWᵀ + b, (rows, n_visible). For binary units, its sigmoid is P(v = 1 | h) (Eq. 2.10)."""
        return h @ self.weight.T + self.visible_bias

    def _free_energy(self, v: Array) -> Tensor:
        """F(v) = −log Σ_h exp(−E(v, h)) for each row, so that P(v) = exp(−F(v)) / Z (Eq. 3.61).

        For binary units the sum factorises over the h_j, and F(v) = −bᵀv − Σ_j softplus(vW + c)_j.
        """
        visible, hidden = self.units
        visible_term = self.visible_bias @ v.T + visible.log_measure(v)
        return -(visible_term + hidden.log_normalizer(self._hidden_input(v)))

    def _gibbs_step(self, v: Array, beta: Operand = 1.0) -> Array:
        """Draw h from P(h | v), then return a new v drawn from P(v | h) (Eqs. 3.71 and 3.72).

        β is the inverse temperature. CD, PCD and hopping use β = 1, where `tempered(a, β)` is just
        a. Only parallel tempering and annealed importance sampling lower it: see `path`.
        """
        visible, hidden = self._blocks()
        h = hidden.units.sample(hidden.tempered(mg.raw(self._hidden_input(v)), beta))
        return visible.units.sample(visible.tempered(mg.raw(self._visible_input(h)), beta))

    def loss(self, batch: Array) -> Tensor:
        """mean F(data) − mean F(negative particles), for a `batch` of v, (rows, n_visible).

        The negative particles are approximate samples of the model. `sampler` makes them by k
        calls of `_gibbs_step`, starting from the batch (CD) or from its previous particles (PCD).
        `Hopping` is PCD in which each particle first tries a Metropolis move to near a row of data.

        The gradient of F(v) is the expectation of E's gradient under P(h | v) (Eq. 3.69), and the
        particles are constants. So this loss has the gradient of Eq. 3.70, the positive phase minus
        the negative phase. Its value is not the negative log-likelihood.
        """
        with mg.no_grad():
            # CD and PCD use only `path().transition`, which is `_gibbs_step` at β = 1.
            particles = self.sampler(self.path(), mg.raw(batch))
            if self.training:  # not in the text: keep a running mean of P(h | v), for centring
                self.offsets.update_hidden([self.units[1].mean(self._hidden_input(batch))])
        return optim.sum_parts(  # adds its arguments, and logs each in the training history
            positive_phase=self._free_energy(batch).mean() + self._log_jacobian(),
            negative_phase=-self._free_energy(Tensor(particles)).mean(),
        )

    def _log_jacobian(self) -> Operand:
        """0 for binary units. Gaussian ones rescale the data, which adds Σ log std to −log P.

        Their `batch` arrives scaled, as a tensor that depends on std. So std is learned too, from
        the positive phase alone: Z is that of the scaled v, and does not depend on std.
        """
        return 0.0 if self.scaler is None else self.scaler.log_volume()

    # ------------------------------------------ the machine at other temperatures (not in the text)

    def path(self) -> BlockGibbs:
        """The tempered distributions p_β, for the samplers and for estimating log Z.

        p_β(v, h) ∝ p_1^β · p_0^(1−β), where p_1 is the RBM and p_0, the base distribution, has
        independent units. The result's `transition(v, β)` is `_gibbs_step`. Its `log_density(v, β)`
        sums h out, by the blocks' `coupling`, and is −F(v) at β = 1. Gaussian units have a
        slightly different path: see `_blocks`.
        """
        return BlockGibbs(*self._blocks(), step=self._gibbs_step)

    def _blocks(self) -> tuple[Block, Block]:
        """Describe the visible and the hidden layer, each by a `Block` (gibbs.py).

        A block's `tempered(a, β)` is β·a + (1 − β)·base bias. The base bias is the input that gives
        each unit its mean on the data, and the coupling is the input from the other layer.
        """
        w, b, c = map(mg.raw, (self.weight, self.visible_bias, self.hidden_bias))
        visible, hidden = self.units
        base_b = visible.input_for(mg.raw(self.offsets[0]))
        # With Gaussian v, each state of h is a component of a mixture. h is uniform at β = 0, so as
        # to favour none, and `squared` makes its tempered input β·vW + β²·c. Summing v out adds
        # ½β²‖hWᵀ‖² to h's log density, which a trained c cancels at β = 1. Unless c shrinks as β²
        # too, distant components vanish at middling β.
        gaussian = self.scaler is not None
        base_c = np.zeros_like(c) if gaussian else hidden.input_for(mg.raw(self.offsets[1]))
        return (
            Block(visible, b, base_b, coupling=lambda h: h @ w.T),
            Block(hidden, c, base_c, coupling=lambda v: v @ w, squared=gaussian),
        )
