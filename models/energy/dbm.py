"""The deep Boltzmann machine (Berglund 2017, §2.1.3; Salakhutdinov and Hinton 2009)."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array, Operand
from minigrad.data import check_counts
from minigrad.models.energy.base import EnergyOptions
from minigrad.models.energy.gibbs import Block, BlockGibbs
from minigrad.models.energy.rbm import RBM
from minigrad.models.energy.samplers import DEEP_STEPS, SMALL_MACHINE
from minigrad.models.energy.stacking import check_sizes, is_first_rank, train_stack
from minigrad.models.energy.units import Binary
from minigrad.models.energy.variational import MeanFieldModel
from minigrad.optim.loop.checkpoints import check_path


class DBM(MeanFieldModel):
    """Binary layers x₀ = v, x₁, …, with E = −Σ_l x_lᵀ W_l x_{l+1} − Σ_l b_lᵀx_l.

    `sizes` runs from the visible layer up, and so do `weights` and `biases`. In `loss`,
    `inference_steps` sweeps of mean field give the positive phase, and `sampler` the negative one.
    """

    _fine_tunes = False  # whether joint training starts from `pretrain`'s stack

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

    def _input(self, level: int, layers: Mapping[int, Array]) -> Operand:
        """What a layer gets from those of its two neighbours that are in `layers`."""
        terms = []
        if level - 1 in layers:
            terms.append(layers[level - 1] @ mg.raw(self.weights[level - 1]))
        if level + 1 in layers:
            terms.append(layers[level + 1] @ mg.raw(self.weights[level]).T)
        return sum(terms[1:], terms[0]) if terms else 0.0

    def _mean_field(self, v: Array, steps: int) -> list[Array]:
        hidden = range(1, len(self.sizes))
        means = {level: mg.raw(self.offsets[level]) for level in hidden}
        fixed = {level: mg.raw(self.biases[level]) for level in hidden}
        fixed[1] = fixed[1] + self._input(1, {0: v})  # v is clamped, so one product is enough
        for _ in range(max(steps, 1)):
            for level in hidden:
                means[level] = mg.sigmoid(fixed[level] + self._input(level, means))
        return [v, *means.values()]

    def _energy(self, layers: Sequence[Array]) -> Tensor:
        total: Tensor = self.biases[0] @ layers[0].T
        for level, (below, above) in enumerate(pairwise(layers)):
            a = below @ self.weights[level] + self.biases[level + 1]
            total = total + (a * above).sum(axis=1)
        return -total

    def loss(self, batch: ArrayLike) -> Tensor:
        """The mean energy under mean field, minus that of the negative particles."""
        data = self._mean_field(mg.raw(self._batch(batch)), self.inference_steps)
        with self.rng:
            model = self._split(self.sampler(self.path(), self._even_states(data)), 0)
        for level in range(1, len(self.sizes), 2):  # means are less noisy than samples
            model[level] = mg.sigmoid(mg.raw(self.biases[level]) + self._input(level, model))
        return self._contrast(data, [model[level] for level in sorted(model)])

    def path(self) -> BlockGibbs:
        """No two even layers touch, nor two odd ones, so a DBM is an RBM between the two sets."""

        def block(parity: int) -> Block:
            levels = range(parity, len(self.sizes), 2)

            def coupling(other: Array) -> Array:
                layers = self._split(other, 1 - parity)
                return np.hstack([self._input(level, layers) for level in levels])

            bias = np.concatenate([mg.raw(self.biases[level]) for level in levels])
            return Block(Binary(), bias, np.concatenate([*map(self._base_bias, levels)]), coupling)

        return BlockGibbs(block(0), block(1))

    def _split(self, x: Array, parity: int) -> dict[int, Array]:
        """A state of the even or of the odd layers, by layer."""
        parts = np.split(x, list(accumulate(self.sizes[parity::2]))[:-1], axis=1)
        return {parity + 2 * i: part for i, part in enumerate(parts)}

    def _even_states(self, means: list[Array]) -> Array:
        return np.hstack([means[0], *map(self.rng.bernoulli, means[2::2])])

    def _chain_states(self, v: Array) -> Array:
        return self._even_states(self._mean_field(v, self.inference_steps))

    def _layers(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        return list(self.weights), list(self.biases)

    def _default_lr(self) -> float:
        """Long steps outrun a large machine's chains, and in a pre-trained one they can grow modes
        that neither the data nor the chains visit.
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
        wanted = pretrain and epochs != 0 and len(self.sizes) > 2 and not self.trained
        if wanted:
            check_counts(epochs=1 if epochs is None else epochs, batch_size=batch_size)
            first = is_first_rank(options)
            if not first or (path is not None and check_path(path, options.get("resume", False))):
                self._fine_tunes = True  # the first rank or the checkpoint supplies the stack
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
        """Set all parameters from a stack of RBMs. `options` go to the `fit` of each.

        `doubled` is the published way. In the DBM a middle layer hears from two sides, so each
        RBM's weights are halved. The bottom and top layers hear from one, so their RBMs hold two
        tied copies of them. That leaves the machine far from the RBMs' likelihood, and without
        tempering it takes hundreds of epochs to get back. So by default a machine of over 512
        units trains ordinary RBMs, and is put together by `grow_from`.
        """
        rows, last = self._visible(data, missing=True, fitting=True), len(self.sizes) - 1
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
        for level, rbm in enumerate(rbms):  # half of the sum of their energies
            own = rbm.state_dict()
            state[f"weights.{level}"] = own["weight"] / 2
            for at, bias in enumerate(("visible_bias", "hidden_bias"), start=level):
                state[f"biases.{at}"] = state.get(f"biases.{at}", 0) + own[bias] / 2
                state[f"offsets.{at}"] = own[f"offsets.{at - level}"]
        self.clusters.load_state_dict(rbms[0].clusters.state_dict())
        return self._load_unfrozen(state)

    def grow_from(self, rbm: RBM, *above: RBM) -> Self:
        """Take a trained RBM as the two lowest layers, and any RBMs that were stacked `above` it.

        The first keeps its whole weights, and with them its likelihood. The others' are halved,
        since they model a layer that has a prior already. A layer's bias then cancels its mean
        input from above. A layer with no RBM of its own starts idle, and tends to stay so.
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
        for level, own in enumerate(rbm.state_dict() for rbm in stack):
            share = 0.5 if level else 1.0
            state[f"weights.{level}"] = share * own["weight"]
            state[f"biases.{level + 1}"] = share * own["hidden_bias"]
            # Half the input leaves a unit nearer to a coin toss than it was in its RBM.
            on = own["offsets.1"]
            state[f"offsets.{level + 1}"] = on**share / (on**share + (1 - on) ** share)
        for level in range(1, min(len(stack) + 1, len(self.sizes) - 1)):
            state[f"biases.{level}"] -= state[f"weights.{level}"] @ state[f"offsets.{level + 1}"]
        return self._load_unfrozen(state)

    def _load_unfrozen(self, state: Mapping[str, ArrayLike]) -> Self:
        frozen = {name for name, p in self.named_parameters() if not p.requires_grad}
        wanted = {key: state[key] for key in state.keys() - frozen - {"initialized"}}
        self.load_state_dict(wanted, strict=False)
        return self


class Doubled(Binary):
    """The mean of two binary units with tied weights, so 0, ½ or 1. Each gets half the input."""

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
        return (4 * math.log(2) * x * (1 - x)).sum(axis=-1)  # ½ comes about in two ways
