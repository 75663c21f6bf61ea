"""`DBM`: the constructor, pre-training and `fit` around the equations of dbm.py."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array
from minigrad.data import check_counts
from minigrad.models.energy.dbm import DBMEquations
from minigrad.models.energy.dbn import check_sizes, is_first_rank, train_stack
from minigrad.models.energy.fitting import DEEP_STEPS, EnergyOptions
from minigrad.models.energy.inference import SMALL_MACHINE
from minigrad.models.energy.rbm_fitting import RBM
from minigrad.models.energy.units import Binary
from minigrad.models.energy.variational import MeanFieldModel
from minigrad.optim.loop.checkpoints import check_path


class DBM(DBMEquations, MeanFieldModel):
    """The deep Boltzmann machine (Berglund 2017, §2.1.3; Salakhutdinov and Hinton 2009).

    Its binary layers x₀ = v, x₁, … have the energy E = −Σ_l x_lᵀ W_l x_{l+1} − Σ_l b_lᵀx_l. `sizes`
    runs from the visible layer up, and so do `weights` and `biases`. In `loss`, `inference_steps`
    sweeps of mean field give the positive phase, and `sampler` gives the negative phase.
    """

    _fine_tunes = False  # whether `fit` starts from pre-trained parameters

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        inference_steps: int = 5,
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        self.sizes, self.inference_steps = check_sizes(sizes), inference_steps
        check_counts(inference_steps=inference_steps)
        super().__init__(self.sizes, [Binary() for _ in self.sizes], seed, device, dtype)
        shapes = pairwise(self.sizes)
        self.weights = nn.ParameterList([self._initial_weight(s, device, dtype) for s in shapes])
        self.biases = nn.ParameterList([nn.Parameter(mg.zeros(n, dtype, device)) for n in sizes])
        if sum(self.sizes) > SMALL_MACHINE:
            self.sampler.k = DEEP_STEPS

    def loss(self, batch: ArrayLike) -> Tensor:
        """The mean energy of the batch under mean field, minus that of the negative particles."""
        v = self._batch(batch)
        with self.rng:
            return super().loss(v)

    def _chain_states(self, v: Array) -> Array:
        return self._sample_even(self._mean_field(v, self.inference_steps))

    def _layers(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        return list(self.weights), list(self.biases)

    def _default_lr(self) -> float:
        """A third of an RBM's learning rate, and less for a large or a pre-trained machine.

        At a higher rate a large machine changes faster than its chains can follow, and a
        pre-trained one can grow modes that neither the data nor the chains visit.
        """
        lr = super()._default_lr() / 3
        if sum(self.sizes) > SMALL_MACHINE:
            return min(lr, 0.01)
        return min(lr, 0.05) if self._fine_tunes else lr

    def fit(
        self,
        data: ArrayLike,
        *,
        pretrain: bool = True,
        epochs: int | None = None,
        **options: Unpack[EnergyOptions],
    ) -> Self:
        """Train all layers together, as `RBM.fit` does.

        An untrained machine is first given to `pretrain`, with the same `epochs` and `batch_size`.
        With `pretrain=False` it starts from small random weights, and its upper layers often fade.
        """
        path, batch_size = options.get("checkpoint"), options.get("batch_size", 100)
        needed = pretrain and epochs != 0 and len(self.sizes) > 2 and not self.trained
        if needed:
            check_counts(epochs=1 if epochs is None else epochs, batch_size=batch_size)
            first = is_first_rank(options)
            if not first or (path is not None and check_path(path, options.get("resume", False))):
                self._fine_tunes = True  # the weights will come from MPI rank 0 or the checkpoint
            else:
                progress, jit = options.get("progress", False), options.get("jit")
                self.pretrain(
                    data, epochs=epochs, batch_size=batch_size, progress=progress, jit=jit
                )
        return super().fit(data, epochs=epochs, **options)

    def pretrain(
        self,
        data: ArrayLike,
        *,
        epochs: int | Sequence[int] | None = None,
        doubled: bool | None = None,
        **options: Unpack[EnergyOptions],
    ) -> Self:
        """Set all parameters from a greedily trained stack of RBMs. `options` go to each `fit`.

        `doubled` is the published method. In the DBM a middle layer gets input from two sides, so
        each RBM's weights are halved. The bottom and top layers get input from one side, so their
        RBMs hold two copies of them, with tied weights. The resulting DBM is far below the RBMs'
        likelihood, and without tempering it takes hundreds of epochs to recover. So by default a
        machine of over 512 units trains ordinary RBMs, and `grow_from` puts them together.
        """
        rows, last = self._checked_rows(data, missing=True, fitting=True), len(self.sizes) - 1
        if last == 1:
            raise ValueError("pre-training needs two hidden layers or more: call fit")
        doubled = sum(self.sizes) <= SMALL_MACHINE if doubled is None else doubled
        kinds = [Doubled() if doubled and n in (0, last) else Binary() for n in range(last + 1)]
        with self._training():
            rbms = [
                RBM(*sizes, visible=below, hidden=above, device=self.device, dtype=self.dtype)
                for sizes, (below, above) in zip(pairwise(self.sizes), pairwise(kinds), strict=True)
            ]
        self.history = train_stack(rbms, rows, epochs, options)
        self._fine_tunes = True
        if not doubled:
            return self.grow_from(*rbms)
        state: dict[str, Array] = {}
        for level, rbm in enumerate(rbms):  # the DBM's energy is half the sum of the RBMs'
            rbm_state = rbm.state_dict()
            state[f"weights.{level}"] = rbm_state["weight"] / 2
            for at, bias in enumerate(("visible_bias", "hidden_bias"), start=level):
                state[f"biases.{at}"] = state.get(f"biases.{at}", 0) + rbm_state[bias] / 2
                state[f"offsets.{at}"] = rbm_state[f"offsets.{at - level}"]
        self.clusters.load_state_dict(rbms[0].clusters.state_dict())
        return self._load_unfrozen(state)

    def grow_from(self, rbm: RBM, *above: RBM) -> Self:
        """Take a trained RBM as the two lowest layers, and any RBMs that were stacked `above` it.

        The first RBM's weights are copied whole, which keeps its likelihood. The others' are
        halved, since each models a layer that the RBM below already gives a prior. Each layer's
        bias is then lowered by its mean input from above. A layer with no RBM of its own keeps its
        small random weights, and tends to stay unused.
        """
        stack = [rbm, *above]
        shapes = [rbm.weight.shape for rbm in stack]
        binary = all(kind.binary for rbm in stack for kind in rbm.units)
        if shapes != list(pairwise(self.sizes))[: len(stack)] or not binary:
            raise ValueError(
                f"need a binary RBM of sizes {self.sizes[:2]}, and so on up: got {shapes}"
            )
        self.clusters.load_state_dict(rbm.clusters.state_dict())
        state, first = self.state_dict(), rbm.state_dict()
        state |= {"biases.0": first["visible_bias"], "offsets.0": first["offsets.0"]}
        for level, rbm_state in enumerate(rbm.state_dict() for rbm in stack):
            share = 0.5 if level else 1.0
            state[f"weights.{level}"] = share * rbm_state["weight"]
            state[f"biases.{level + 1}"] = share * rbm_state["hidden_bias"]
            # Halving a unit's input moves its mean towards ½: this is σ(share·logit(mean)).
            mean = rbm_state["offsets.1"]
            state[f"offsets.{level + 1}"] = mean**share / (mean**share + (1 - mean) ** share)
        for level in range(1, min(len(stack) + 1, len(self.sizes) - 1)):
            state[f"biases.{level}"] -= state[f"weights.{level}"] @ state[f"offsets.{level + 1}"]
        return self._load_unfrozen(state)

    def _load_unfrozen(self, state: Mapping[str, ArrayLike]) -> Self:
        """Load the entries of `state`, except for frozen parameters and the `initialized` flag."""
        frozen = {name for name, p in self.named_parameters() if not p.requires_grad}
        unfrozen = {key: state[key] for key in state.keys() - frozen - {"initialized"}}
        self.load_state_dict(unfrozen, strict=False)
        return self


class Doubled(Binary):
    """Two copies of a binary unit with tied weights, for pre-training. Each gets half the input.

    The state is the mean of the two copies: 0, ½ or 1.
    """

    binary = False

    def mean(self, a: Array) -> Array:
        return super().mean(a / 2)

    def input_for(self, mean: Array) -> Array:
        return 2 * super().input_for(mean)

    def sample(self, a: Array) -> Array:
        on, rng = self.mean(a), mg.random.current()
        return (rng.bernoulli(on) + rng.bernoulli(on)) / 2

    def log_normalizer(self, a: Array) -> Array:
        return 2 * super().log_normalizer(a / 2)

    def log_measure(self, x: Array) -> Array:
        return (4 * math.log(2) * x * (1 - x)).sum(axis=-1)  # log 2 at ½, which arises two ways
