"""The deep belief net, and the greedy layer-by-layer training of a stack of RBMs.

A DBN has an RBM on top, and directed layers that lead down from it to the data. With two hidden
layers, P(v, h₁, h₂) = P(v | h₁)·P(h₁, h₂), as in Bengio's GSN talk (2013).
"""

import copy
import itertools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, HostArray
from minigrad.data import check_counts
from minigrad.models.energy.fitting import DEEP_STEPS, EnergyOptions
from minigrad.models.energy.gibbs import block_rows
from minigrad.models.energy.inference import CHEAP_UNITS_PER_ROW, SMALL_MACHINE
from minigrad.models.energy.partition import Estimate, log_sum_over_states
from minigrad.models.energy.rbm_fitting import RBM
from minigrad.models.energy.units import Kind
from minigrad.models.model import Model
from minigrad.models.scalers import Standardizer
from minigrad.optim.loop.checkpoints import check_path
from minigrad.saving import migrations


class DBN(Model):
    """A deep belief net: a stack of RBMs, `rbms`, with layer `sizes` from the visible one up.

    The top RBM is the prior. Each RBM below it gives the generative P(its visible layer | its
    hidden layer), and in the other direction the approximate posterior q. `visible` is the unit
    type of the data.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        visible: Kind = "binary",
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        super().__init__(seed)
        self.sizes = check_sizes(sizes)
        with self.rng:
            self.rbms = nn.ModuleList().extend(
                RBM(*pair, visible="binary" if level else visible, device=device, dtype=dtype)
                for level, pair in enumerate(itertools.pairwise(self.sizes))
            )
        # The RBMs share one generator, so an `evaluate` hook that uses any of them cannot change
        # the random numbers of training.
        for rbm in self.rbms:
            rbm.rng = self.rng
            if rbm.n_visible + rbm.n_hidden > SMALL_MACHINE:
                rbm.sampler.k = DEEP_STEPS
        self._mark_rng()  # fix where training's random numbers start, before any RBM draws some

    def fit(
        self,
        data: ArrayLike,
        *,
        epochs: int | Sequence[int | None] | None = None,
        **options: Unpack[EnergyOptions],
    ) -> Self:
        """Train the RBMs one at a time, from the bottom. `options` go to the `fit` of each.

        `epochs` may list a count for each RBM, with 0 for one that is trained already.

        An RBM with enough hidden units starts as the transpose of the one below it, so the lower
        bound starts at that one's likelihood. Each RBM has its own checkpoint: "run.npz" stands for
        "run.1.npz", "run.2.npz" and so on.
        """
        rows = self.rbms[0]._checked_rows(data, missing=True, fitting=True)
        with self._training():
            self.history = train_stack(list(self.rbms), rows, epochs, options, _start_as_mirror)
        self.trained = True
        return self

    def loss(self, batch: ArrayLike) -> Tensor:
        """The sum of the RBMs' losses, each on a sample of the layer below it."""
        with self.rng:
            upper = self._sample_up(mg.raw(self.rbms[0]._batch(batch)))[1:]
        inputs = [batch, *map(Tensor, upper)]
        losses: list[Tensor] = [rbm.loss(x) for rbm, x in zip(self.rbms, inputs, strict=True)]
        return sum(losses[1:], losses[0])

    def _sample_up(self, v: Array) -> list[Array]:
        """Return [v, h₁, …]: v, and a draw from q of each hidden layer except the top one."""
        layers = [v]
        for rbm in self.rbms[:-1]:
            layers.append(rbm.units[1].sample(rbm._hidden_input(layers[-1])))
        return layers

    def _log_joint(self, layers: list[Array]) -> Array:
        """log P(v, h₁, …) + log Z for each row of those `layers`. The top layer is summed out."""
        total: Array = -self.rbms[-1]._free_energy(layers[-1]) - self.rbms[0]._log_jacobian()
        for rbm, below, above in zip(self.rbms, layers, layers[1:], strict=False):
            total = total + rbm.units[0].log_prob(below, rbm._visible_input(above))
        return mg.raw(total)

    def _log_weight(self, layers: list[Array]) -> Array:
        """The log importance weight of each row of `layers`: log P(v, h) + log Z − log q(h | v)."""
        total = self._log_joint(layers)
        for rbm, below, above in zip(self.rbms, layers, layers[1:], strict=False):
            total = total - rbm.units[1].log_prob(above, mg.raw(rbm._hidden_input(below)))
        return total

    def _log_weights(self, v: Array, n_samples: int) -> Array:
        """`_log_weight` for `n_samples` draws of h from q(h | v), of shape (n_samples, rows)."""
        return np.stack([self._log_weight(self._sample_up(v)) for _ in range(n_samples)])

    def log_partition(
        self, method: str = "auto", *, start: ArrayLike | None = None, **options: Any
    ) -> Estimate:
        """log Z, which is the top RBM's: see `RBM.log_partition`. `start` holds rows of data."""
        top: RBM = self.rbms[-1]
        return top.log_partition(method, start=self._top_visible(start), **options)

    def _log_z(self, given: float | None) -> float:
        return float(self.log_partition() if given is None else given)

    def _top_visible(self, rows: ArrayLike | None) -> ArrayLike | None:
        """Map rows of data to states of the top RBM's visible layer, by sampling from q."""
        if rows is None or len(self.rbms) == 1:
            return rows
        return self._report(lambda v: self._sample_up(v)[-1], self.rbms[0]._checked_states(rows))

    def lower_bound(
        self, data: ArrayLike, log_z: float | None = None, *, n_samples: int = 5
    ) -> HostArray:
        """E_q[log P(v, h) − log q(h | v)] ≤ log P(v) for each row, as a mean over draws of h."""
        check_counts(n_samples=n_samples)
        rows = self.rbms[0]._checked_states(data)
        bound = self._report(lambda v: self._log_weights(v, n_samples).mean(axis=0), rows)
        return bound - self._log_z(log_z)

    def log_likelihood(
        self, data: ArrayLike, log_z: float | None = None, *, n_samples: int = 20
    ) -> HostArray:
        """log P(v) for each row. Without `log_z`, each call runs `log_partition`.

        The layers between the data and the top are enumerated if they have at most 10 units. If
        not, they are importance-sampled from q, which in expectation lies between `lower_bound`
        and the truth, and reaches the truth as `n_samples` grows.
        """
        check_counts(n_samples=n_samples)
        rows, middle, width = self.rbms[0]._checked_states(data), self.sizes[1:-1], sum(self.sizes)

        def enumerated(v: Array) -> Array:
            def log_density(h: Array) -> Array:
                layers = np.split(h, list(itertools.accumulate(middle))[:-1], axis=1)
                return self._log_joint([v[:, None], *layers])

            return log_sum_over_states(log_density, sum(middle), self.device, len(v) * width)

        def sampled(v: Array) -> Array:
            return mg.logsumexp(self._log_weights(v, n_samples), axis=0) - math.log(n_samples)

        if 0 < sum(middle) <= CHEAP_UNITS_PER_ROW:
            block = block_rows(width << sum(middle), self.device)
            return self._report(enumerated, rows, rows=block) - self._log_z(log_z)
        return self._report(sampled, rows) - self._log_z(log_z)

    def transform(self, data: ArrayLike) -> HostArray:
        """The top layer's means, after one upward pass of means."""
        for rbm in self.rbms:
            data = rbm.transform(data)
        return np.asarray(data)

    def sample(
        self, n: int, *, steps: int = 1000, start: ArrayLike | None = None, means: bool = False
    ) -> HostArray:
        """Ancestral sampling: `RBM.sample` at the top, and then one pass down."""
        *lower, top = self.rbms
        start = self._top_visible(start)
        x = top.sample(n, steps=steps, start=start, means=means and not lower)

        def descend(x: Array) -> Array:
            for rbm in reversed(lower):
                units, a = rbm.units[0], mg.raw(rbm._visible_input(x))
                x = rbm._as_rows(units.mean(a) if means and rbm is lower[0] else units.sample(a))
            return x

        return self._report(descend, top._checked_rows(x))

    def impute(self, data: ArrayLike, *, steps: int = 200, means: bool = False) -> HostArray:
        """`data` with each NaN replaced by a draw from P(missing | known), or by its mean.

        The lowest RBM makes a first guess. Then each step draws the missing values given h, and
        proposes a new h from q, which is accepted or rejected by the Metropolis–Hastings rule.
        """
        bottom: RBM = self.rbms[0]
        if len(self.rbms) == 1:
            return bottom.impute(data, steps=steps, means=means)

        first_guess = bottom._clamped_chain(steps)

        def chain(rows: Array, steps: int, means: bool) -> Array:
            layers = self._sample_up(first_guess(rows, steps, False))
            total = np.zeros_like(rows)
            for _ in range(steps):
                a = mg.raw(bottom._visible_input(layers[1]))
                total = total + bottom.units[0].mean(a) / steps
                layers[0] = np.where(np.isnan(rows), bottom.units[0].sample(a), layers[0])
                proposal = self._sample_up(layers[0])
                log_ratio = self._log_weight(proposal) - self._log_weight(layers)
                accepted = (np.log(bottom.rng.uniform_like(log_ratio)) < log_ratio)[:, None]
                layers = [np.where(accepted, *pair) for pair in zip(proposal, layers, strict=True)]
            return total if means else layers[0]

        return bottom._impute(chain, data, steps, means)

    def to_classifier(self, n_classes: int) -> nn.Sequential:
        """A network for fine-tuning: a copy of `transform`, then a new layer of logits."""
        check_counts(n_classes=n_classes)
        net, shapes = nn.Sequential(), itertools.pairwise([*self.sizes, n_classes])
        with self._inference():
            *hidden, head = [nn.Linear(*s, device=self.device, dtype=self.dtype) for s in shapes]
        if (scaler := self.rbms[0].scaler) is not None:
            fixed = Standardizer(self.sizes[0], self.device, self.dtype)
            scale = mg.raw(scaler.scale) * np.exp(mg.raw(scaler.log_std))
            fixed.load_state_dict({"mean": scaler.mean, "scale": scale})
            net.append(fixed)
        for layer, rbm in zip(hidden, self.rbms, strict=True):
            layer.load_state_dict({"weight": mg.raw(rbm.weight).T, "bias": rbm.hidden_bias})
            net.extend([layer, nn.Sigmoid()])
        return net.append(head)


def _start_as_mirror(rbm: RBM, below: RBM) -> None:
    """Initialise an untrained RBM as the transpose of the one `below`, where that is possible.

    It needs at least as many hidden units as `below` has visible ones, and those must be binary.
    The net then has the lower RBM's likelihood and a tight bound, and raising the new RBM's
    likelihood raises that bound (Hinton, Osindero and Teh 2006).
    """
    n = below.n_visible
    frozen = not all(p.requires_grad for p in rbm.parameters())
    if rbm.trained or frozen or rbm.n_hidden < n or not below.units[0].binary:
        return
    weight = rbm.weight.edit()
    weight[:, :n] = mg.raw(below.weight).T
    rbm.hidden_bias.edit()[:n] = mg.raw(below.visible_bias)
    rbm.offsets[1].edit()[:n] = mg.raw(below.offsets[0])
    # The hidden units beyond the first n are on half of the time. Cancel their mean input.
    rbm.visible_bias.edit()[...] = mg.raw(below.hidden_bias) - weight[:, n:].sum(axis=1) / 2
    rbm.trained = True


# -------------------------------------------------- greedy training, shared with `DBM.pretrain`


def train_stack(
    rbms: Sequence[RBM],
    rows: Array,
    epochs: int | Sequence[int | None] | None,
    options: EnergyOptions,
    prepare: Callable[[RBM, RBM], None] | None = None,
) -> optim.History:
    """Fit the first RBM to `rows`, and each later one to the hidden means of the one below.

    `prepare(rbm, the one below)` is called before each later RBM is fitted. Returns the RBMs'
    histories joined into one, with a "layer" in each entry.
    """
    layer_epochs = list(epochs) if isinstance(epochs, Iterable) else [epochs] * len(rbms)
    valid = (n is None or (isinstance(n, int | np.integer) and n >= 0) for n in layer_epochs)
    if len(layer_epochs) != len(rbms) or not all(valid):
        raise ValueError(f"epochs must be a count, or one for each of {len(rbms)} RBMs: {epochs}")
    if isinstance(options.get("optimizer"), optim.Optimizer):
        raise ValueError("each RBM needs its own optimizer: give a function that makes one")
    name, resume = options.get("checkpoint"), options.get("resume", False)
    if not is_first_rank(options):  # only that process reads and writes files
        name, resume = None, False
    files = [name and _checkpoint(name, level + 1, resume) for level in range(len(rbms))]
    history: optim.History = []
    for level, rbm in enumerate(rbms):
        if level:
            rows = _hidden_means(rbms[level - 1], rows)
            if prepare is not None:
                prepare(rbm, rbms[level - 1])
        if layer_epochs[level] != 0:
            if rbm.rng is mg.random.current():  # a DBN's RBM: go on from the shared generator
                rbm.training_state = None
            method = copy.deepcopy(options.get("method"))  # a sampler holds one RBM's chains
            changes: EnergyOptions = {
                "checkpoint": files[level],
                "resume": resume,
                "method": method,
            }
            rbm.fit(rows, epochs=layer_epochs[level], **options | changes)
            history += [{"layer": level + 1, **epoch} for epoch in rbm.history]
    return history


def _hidden_means(rbm: RBM, rows: Array) -> Array:
    """Training data for the next RBM: `rbm`'s hidden means, with `rows` sampled as in `fit`."""

    def encode(v: Array) -> Array:
        v = rbm._sampled_rows(v, rbm.units[0].unit_interval, bool(np.isnan(v).any()))
        return rbm.units[1].mean(rbm._hidden_input(rbm._states(v)))

    return rbm._report(encode, rows, rows=rbm._rows_per_block())


def _checkpoint(name: str | os.PathLike[str], layer: int, resume: bool) -> Path:
    """A layer's checkpoint file. For layer 1, "run.npz" gives "run.1.npz" and "a.5" "a.5.1.npz"."""
    path = Path(f"{os.fspath(name).removesuffix('.npz')}.{layer}.npz")
    if resume:
        migrations.copy_layer_checkpoint(name, layer, path, mg.load)
    check_path(path, resume)  # fail now, and not after the layers below have trained
    return path


def check_sizes(sizes: Sequence[int]) -> list[int]:
    """Check a deep model's layer sizes, and return them as a list of Python ints."""
    if np.ndim(sizes) != 1 or len(sizes) < 2:
        raise ValueError(f"sizes must list the visible layer and the hidden ones, got {sizes!r}")
    check_counts(**{f"sizes[{i}]": size for i, size in enumerate(sizes)})
    return [int(size) for size in sizes]


def is_first_rank(options: EnergyOptions) -> bool:
    """Whether this process is MPI rank 0, or is training without MPI."""
    comm = options.get("comm")
    return comm is None or bool(comm.rank == 0)
