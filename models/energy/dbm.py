"""The deep Boltzmann machine (Berglund 2017, §2.1.3; Salakhutdinov and Hinton 2009).

Layers of binary units x₀ = v, x₁, …, x_L, each joined only to the layers next to it, have

    E(x) = −Σ_l x_lᵀ W_l x_{l+1} − Σ_l b_lᵀx_l        P(x) = exp(−E(x)) / Z
    P(x_l = 1 | the other layers) = σ(b_l + x_{l−1} W_{l−1} + x_{l+1} W_lᵀ)

In the text's notation v is x, x_l is h⁽ˡ⁾, W_0 is W, W_l is U⁽ˡ⁾, b_0 is b and b_l is c⁽ˡ⁾.

The log-likelihood's gradient has the two phases of Eq. 3.64, and neither is tractable here. The
text stops at the energy. As in Salakhutdinov and Hinton, mean field approximates the positive
phase, and persistent Gibbs chains the negative phase. One training step computes `loss` on a batch,
differentiates it, and moves every W_l and b_l against the gradient by SGD. The constructor,
pre-training and `fit` are in dbm_fitting.py.

Two defaults depart from both sources, and other departures are marked where they occur.
- The sampler is `Hopping` (samplers.py). Before its Gibbs steps, each persistent chain tries a
  Metropolis move of all its layers, to where one Gibbs step leads from a row of the batch.
- `fit` centres the gradient before the update (gradients.py). For W_l, each x_l x_{l+1}ᵀ becomes
  (x_l − o_l)(x_{l+1} − o_{l+1})ᵀ, with the `offsets` o. That changes the step's direction, not E.

Arrays have one row per example or chain. `mg.raw(x)` is x's plain array, which gets no gradient.

An `Array` is a NumPy array or a `Tensor`. Given a tensor, NumPy's own functions are differentiated.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, Operand
from minigrad.models.energy.gibbs import Block, BlockGibbs
from minigrad.models.energy.gradients import Offsets
from minigrad.models.energy.samplers import CD
from minigrad.models.energy.units import Binary

# No two even layers are joined, nor two odd ones, so either set can be sampled at once given the
# other. A Gibbs chain therefore stores only the even layers, side by side: [x₀, x₂, …].
EVEN, ODD = 0, 1


class DBMEquations(nn.Module):
    """The equations of a DBM. `DBM` inherits them and creates the attributes below."""

    sizes: list[int]  # the number of units in each layer, from v up; `level` below is the index l
    weights: nn.ParameterList  # W_l, (sizes[l], sizes[l + 1])
    biases: nn.ParameterList  # b_l, (sizes[l],)
    inference_steps: int  # the number of mean-field sweeps in training
    sampler: CD  # CD or a subclass (samplers.py); sampler(path, first states) gives particles
    offsets: Offsets  # each layer's mean on the data: exact for v, and above it a running average

    def _energy(self, layers: Sequence[Array]) -> Tensor:
        """E for each row, where `layers[l]` is x_l, (rows, sizes[l]).

        E is linear in each unit, so for independent units its expectation is E at their means.
        """
        total: Tensor = self.biases[0] @ layers[0].T
        for level, (below, above) in enumerate(pairwise(layers)):
            a = below @ self.weights[level] + self.biases[level + 1]
            total = total + (a * above).sum(axis=1)
        return -total

    def _input(self, level: int, layers: Mapping[int, Array]) -> Operand:
        """x_{l−1} W_{l−1} + x_{l+1} W_lᵀ. A neighbour that is not in `layers` is left out."""
        terms = []
        if level - 1 in layers:
            terms.append(layers[level - 1] @ mg.raw(self.weights[level - 1]))
        if level + 1 in layers:
            terms.append(layers[level + 1] @ mg.raw(self.weights[level]).T)
        return sum(terms[1:], terms[0]) if terms else 0.0

    def _mean_field(self, v: Array, steps: int) -> list[Array]:
        """Approximate P(hidden layers | v) by independent units, and return [v, μ₁, …, μ_L].

        Each of `steps` sweeps, at least one, goes up the layers and sets μ_l = σ(b_l + the input
        from its neighbours' means). Every such update raises the variational bound on log P(v).
        """
        hidden = range(1, len(self.sizes))
        # Not in the sources: the means start at their running averages.
        means = {level: mg.raw(self.offsets[level]) for level in hidden}
        # The part of each layer's input that no sweep changes: its bias, and for x₁ also vW₀.
        fixed = {level: mg.raw(self.biases[level]) for level in hidden}
        fixed[1] = fixed[1] + self._input(1, {0: v})
        for _ in range(max(steps, 1)):
            for level in hidden:
                means[level] = mg.sigmoid(fixed[level] + self._input(level, means))
        return [v, *means.values()]

    def _gibbs_step(self, x_even: Array, beta: Operand, even: Block, odd: Block) -> Array:
        """Draw the odd layers given the even ones, then return new even layers given those.

        `even` and `odd` come from `_block`, and `units.sample(a)` draws 1 with probability σ(a).
        β is the inverse temperature. CD, PCD and hopping use β = 1, where `tempered(a, β)` is just
        a. Only parallel tempering and AIS lower it: see `path`.
        """
        x_odd = odd.units.sample(odd.tempered(self._coupling(ODD, x_even) + odd.bias, beta))
        return even.units.sample(even.tempered(self._coupling(EVEN, x_odd) + even.bias, beta))

    def loss(self, batch: Array) -> Tensor:
        """mean E(mean-field means) − mean E(negative particles), for a `batch` of v.

        The negative particles are approximate samples of the model. `sampler` makes them by k
        calls of `_gibbs_step`, starting from a draw of the mean-field posterior (CD) or from its
        previous particles (PCD). `Hopping` is PCD that makes its proposals from that draw.

        Means and particles are constants, so the gradient is the positive phase minus the negative
        phase (Eq. 3.70). The value is not the negative log-likelihood.
        """
        means = self._mean_field(mg.raw(batch), self.inference_steps)
        particles = self._split(self.sampler(self.path(), self._sample_even(means)), EVEN)
        # The text does this for an RBM's h. We give all odd layers their means, for less noise.
        for level in range(ODD, len(self.sizes), 2):
            bias = mg.raw(self.biases[level])
            particles[level] = mg.sigmoid(bias + self._input(level, particles))
        if self.training:  # not in the sources: keep running averages of the means, for centring
            self.offsets.update_hidden(means[1:])
        return optim.sum_parts(  # adds its arguments, and logs each in the training history
            positive_phase=self._energy(means).mean(),
            negative_phase=-self._energy([particles[level] for level in sorted(particles)]).mean(),
        )

    # --------------------------------------------------- the even and the odd layers as two blocks

    def _sample_even(self, means: list[Array]) -> Array:
        """A chain's state from mean-field means: v, then a binary draw of x₂, x₄ and so on."""
        return np.hstack([means[0], *map(mg.random.current().bernoulli, means[2::2])])

    def _split(self, x: Array, parity: int) -> dict[int, Array]:
        """Cut the EVEN or the ODD layers, side by side in `x`, into a dict from l to x_l."""
        parts = np.split(x, list(accumulate(self.sizes[parity::2]))[:-1], axis=1)
        return {parity + 2 * i: part for i, part in enumerate(parts)}

    def _coupling(self, parity: int, other: Array) -> Array:
        """`_input` for all EVEN or all ODD layers, side by side, given the `other` set's states."""
        layers, levels = self._split(other, 1 - parity), range(parity, len(self.sizes), 2)
        return np.hstack([self._input(level, layers) for level in levels])

    def _block(self, parity: int) -> Block:
        """Describe the EVEN or the ODD layers as one wide layer, by a `Block` (gibbs.py).

        Its `tempered(a, β)` is β·a + (1 − β)·base_bias, where `base_bias` is the logit of each
        unit's mean on the data.
        """
        units, levels = Binary(), range(parity, len(self.sizes), 2)
        bias = np.concatenate([mg.raw(self.biases[level]) for level in levels])
        base_bias = np.concatenate([units.input_for(mg.raw(self.offsets[at])) for at in levels])
        return Block(units, bias, base_bias, coupling=lambda other: self._coupling(parity, other))

    def path(self) -> BlockGibbs:
        """The tempered distributions p_β, through which samplers and AIS use the machine.

        AIS is annealed importance sampling (partition.py). p_β is ∝ p_1^β · p_0^(1−β), where p_1 is
        the DBM, and p_0 has independent units with their means on the data (our choice). A state
        holds the even layers, and the result's `transition(state, β)` is `_gibbs_step`. Its
        `log_density(state, β)` sums the odd layers out, by the blocks' `coupling`.
        """
        even, odd = self._block(EVEN), self._block(ODD)
        return BlockGibbs(even, odd, step=lambda x, beta: self._gibbs_step(x, beta, even, odd))
