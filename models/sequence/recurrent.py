"""The layers of the recurrent sequence models, their `fit`, and a regulariser for plain RNNs.

A model has a `Reader`, an RNN, for each direction. At step t each gives a *summary*: a feature
vector of the steps on its own side of t, without x_t. A `Readout` maps the summaries to the logits
of x_t. This is Figure 2.8 of Berglund (2017).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self, TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, HostArray
from minigrad.data import check_counts
from minigrad.models.model import FitOptions, Recipe
from minigrad.models.sequence.model import SequenceModel
from minigrad.models.sequence.series import with_outages
from minigrad.models.sequence.windows import TrainingWindows

WINDOW = 32  # the default length of a training window, in steps

# A reader's state: its last input (1, B, n_inputs), h (layers, B, n_hidden), and an LSTM's c.
State: TypeAlias = list[Array]


class NetworkOptions(TypedDict, total=False):
    """The options of every recurrent sequence model, with their defaults.

    cell:      "gru", "lstm", "tanh" or "relu".
    n_layers:  1; layers of cells in each direction.
    leak:      None; leaky integration for "tanh" and "relu" cells, as in `nn.RNN`.
    shortcut:  True; the output also reads the neighbouring steps directly, so that it need not
               spend hidden units on, say, which notes are being held.
    n_readout: 0; rectified units between the states and the output, beside the linear path.
    dropout:   0; the probability that a hidden unit is dropped from the readout in training.
    """

    cell: str
    n_layers: int
    leak: ArrayLike | None
    shortcut: bool
    n_readout: int
    dropout: float


DEFAULTS = NetworkOptions(
    cell="gru", n_layers=1, leak=None, shortcut=True, n_readout=0, dropout=0.0
)


class Reader(nn.Module):
    """An RNN that reads a sequence in one direction, and summarises the steps *before* each."""

    def __init__(self, n_inputs: int, n_hidden: int, options: NetworkOptions, **where: Any):
        cell, sizes = options["cell"], (n_inputs, n_hidden, options["n_layers"])
        self.rnn: nn.RNN | nn.GRU | nn.LSTM
        if cell in ("tanh", "relu"):
            self.rnn = nn.RNN(*sizes, cell, leak=options["leak"], **where)
        elif cell not in ("gru", "lstm"):
            raise ValueError(f'cell must be "gru", "lstm", "tanh" or "relu", not {cell!r}')
        elif options["leak"] is not None:
            raise ValueError(f'leak is for "tanh" and "relu" cells: a {cell} learns what to keep')
        else:
            self.rnn = (nn.GRU if cell == "gru" else nn.LSTM)(*sizes, **where)
        if not 0 <= options["dropout"] < 1:
            raise ValueError(f"dropout must lie in [0, 1), got {options['dropout']}")
        self.shortcut, self.dropout = options["shortcut"], options["dropout"]
        self.n_features = n_hidden + n_inputs * self.shortcut

    def start(self, batch: int) -> State:
        """The state of `batch` sequences before any step: all zeros."""
        rnn, weight = self.rnn, self.rnn.weight_hh_l0
        shapes = [(1, batch, rnn.input_size)]
        shapes += [(rnn.num_layers, batch, rnn.hidden_size)] * (1 + isinstance(rnn, nn.LSTM))
        return [mg.raw(mg.zeros(shape, weight.dtype, weight.device)) for shape in shapes]

    def forward(
        self, x: Array, state: State, lengths: HostArray | None, noisy: bool
    ) -> tuple[Array, State]:
        """Read x (T, B, n_inputs): return the summaries (T, B, n_features), and the final state.

        Summary t is the top layer's h_{t−1}, and with `shortcut` also the input x_{t−1}. If
        `noisy`, dropout applies to h. Padding comes last, so only the final state needs the
        `lengths`. That state is cut from its graph, so carrying it to the next call truncates
        backpropagation.
        """
        last, *memory = map(Tensor, state)
        inputs, is_lstm = np.concatenate([last, x]), len(memory) == 2
        h, after = self.rnn(x, tuple(memory) if is_lstm else memory[0], lengths)
        before = nn.dropout(np.concatenate([memory[0][-1:], h[:-1]]), self.dropout, noisy)
        summaries = np.concatenate([before, inputs[:-1]], axis=-1) if self.shortcut else before
        end = -1 if lengths is None else (lengths, np.arange(len(lengths)))
        return summaries, [mg.raw(inputs)[end][None], *map(mg.raw, after if is_lstm else [after])]

    def summary(self, state: State) -> Array:
        """The summary (B, n_features) for the step that comes after `state`."""
        last, h = state[0][0], state[1][-1]
        return Tensor(np.concatenate([h, last], axis=-1) if self.shortcut else h)


def select_rows(state: State, rows: Array) -> State:
    """The state of the given `rows` of the batch. A row may be selected many times."""
    return [part[:, rows] for part in state]


class Readout(nn.Module):
    """The output layer: from the readers' summaries (..., n_features) to (..., n_outputs).

    It is linear, plus a hidden layer of `n_readout` rectified units. The model adds the bias.
    """

    def __init__(self, n_features: int, n_readout: int, n_outputs: int, **where: Any):
        if n_readout < 0:
            raise ValueError(f"n_readout must not be negative, got {n_readout}")
        self.direct = nn.Linear(n_features, n_outputs, bias=False, **where)
        self.deep = None
        if n_readout:
            self.deep = nn.Sequential(
                nn.Linear(n_features, n_readout, **where),
                nn.ReLU(),
                nn.Linear(n_readout, n_outputs, bias=False, **where),
            )

    def forward(self, features: Array) -> Array:
        logits = self.direct(features)
        return logits if self.deep is None else logits + self.deep(features)


class RecurrentModel(SequenceModel):
    """A sequence model whose logits come from a reader for each direction, and a readout."""

    two_way: ClassVar[bool] = False  # whether there is a backward reader
    _most_factors = 8

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        output: str = "categorical",
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
        **options: Unpack[NetworkOptions],
    ):
        super().__init__(n_visible, output=output, seed=seed, device=device, dtype=dtype)
        if unknown := sorted(set(options) - set(DEFAULTS)):
            raise TypeError(f"unknown option {unknown[0]!r}: the options are {', '.join(DEFAULTS)}")
        options, where = DEFAULTS | options, {"device": device, "dtype": dtype}
        with self.rng:
            self.forward_reader = Reader(self._n_inputs(), n_hidden, options, **where)
            if self.two_way:
                self.backward_reader = Reader(self._n_inputs(), n_hidden, options, **where)
            n_features = (1 + self.two_way) * self.forward_reader.n_features
            self.readout = Readout(n_features, options["n_readout"], len(self.bias), **where)

    def _n_inputs(self) -> int:
        """The size of the vector that a reader takes in at each step."""
        return self.distribution.n_inputs

    def _inputs(self, x: Array, last: Array) -> Array:
        """A reader's inputs for steps x that may hold NaN. `last` is its input just before x."""
        return self.distribution.inputs(x, last, mg.raw(self.bias))

    def read(
        self,
        x: Array,
        state: State | None = None,
        lengths: HostArray | None = None,
        backward: bool = False,
        noisy: bool = False,
    ) -> tuple[Array, State]:
        """Run the forward or `backward` reader over x (T, B, n_visible), from `state` or afresh.

        Return its summaries (T, B, n_features) and its final state: see `Reader.forward`. For the
        backward reader, the caller reverses x.
        """
        reader = self.backward_reader if backward else self.forward_reader
        state = state or reader.start(x.shape[1])
        return reader(self._inputs(x, state[0]), state, lengths, noisy)

    def logits(self, before: Array, after: Array | None = None) -> Array:
        """The logits of a step, from the summaries of the steps `before` and perhaps `after`."""
        sides = [before] if after is None else [before, after]
        features = before if after is None else np.concatenate(sides, axis=-1)
        # With `shortcut`, each summary ends with the input at the neighbouring step.
        neighbours = (
            side[..., -self._n_inputs() :] for side in sides if self.forward_reader.shortcut
        )
        return self.distribution.logits(self.readout(features) + self.bias, neighbours)

    def _window(self) -> int:
        """The length of the training windows, if the user gives none."""
        return WINDOW

    def _carrying_loss(self, batch_size: int) -> Callable[[Array, Array, Array], Array]:
        """Return the loss for `carry=True`, which keeps the RNN state from batch to batch."""
        raise ValueError(f"{type(self).__name__} cannot carry its state: only OneWayRNN can")

    def fit(
        self,
        sequences: Sequence[ArrayLike],
        *,
        length: int | None = None,
        carry: bool = False,
        clip: float | None = 5.0,
        **options: Unpack[FitOptions],
    ) -> Self:
        """Train on batches of 16 windows of `length` steps, by Adam. NaN marks a missing value.

        The defaults are `lr=0.01` and 10 epochs, or as many as make 200 updates. For real values
        they are 0.02 and 500 updates, with a weight decay of 4 / the length of the data.

        length: 32 by default, and more for a `BidirectionalNADE` on a series with long holes.
        carry:  take the windows in order and start each from the state that the last one left:
                truncated backpropagation through time. For `OneWayRNN`.
        clip:   the norm that a larger gradient is scaled down to, or None.
        """
        checked, batch_size = self._training_data(sequences), options.get("batch_size", 16)
        spacing = WINDOW if length is None else length
        check_counts(length=spacing, batch_size=batch_size)
        if clip is not None and not clip > 0:
            raise ValueError(f"clip must be positive or None, got {clip}")
        if carry and options.get("comm") is not None:
            raise ValueError("carry=True keeps its state in one process, so it cannot use comm=")
        carrying = self._carrying_loss(batch_size) if carry else None
        parameters, n_steps = list(self.parameters()), sum(map(len, checked))
        real = self.output == "gaussian"
        windows = TrainingWindows(checked, spacing, batch_size, carry, self.device)

        def adapt_windows() -> None:
            """Apply the hole length and season that `initialize` or a checkpoint has set."""
            windows.length = length or self._window()
            if self.season is not None:
                windows.hold(self._without_season(checked))

        def loss(*batch: Array) -> Array:
            steps, lengths, continues = map(mg.raw, batch)
            x = self.distribution.to_vectors(steps.swapaxes(0, 1).copy(), self.dtype)
            seen = with_outages(x) if real else x
            return carrying(x, seen, continues) if carrying else self._loss(x, seen, lengths)

        recipe = Recipe(
            lr=0.02 if real else 0.01,
            batch_size=batch_size,
            epochs=10,
            updates=500 if real else 200,
            optimizer=lambda lr: optim.Adam(
                parameters, lr, weight_decay=4 / n_steps if real else 0.0
            ),
            loss=loss,
            batches=lambda size: windows,
            on_start=adapt_windows,
            before_step=None if clip is None else partial(optim.clip_grad_norm_, parameters, clip),
            settings={"length": spacing, "carry": carry, "clip": clip},
        )
        return self.fit_with(recipe, checked, **options)


def propagation_penalty(rnn: nn.RNN, outputs: Tensor, loss: Tensor) -> Array:
    """The regulariser against vanishing gradients of Pascanu, Mikolov and Bengio (2013).

    Ω is the mean of (‖δ_t ∂h_t/∂h_{t−1}‖ / ‖δ_t‖ − 1)², where δ_t = ∂loss/∂h_t. It is 0 if the
    gradient neither shrinks nor grows on its way back in time. `outputs` is what a one-layer,
    one-way `rnn` returned, and `loss` was computed from it. Add a multiple of Ω to the loss. δ and
    h count as constants, so only the recurrent weights get a gradient.
    """
    if not isinstance(rnn, nn.RNN) or rnn.num_layers > 1 or rnn.bidirectional:
        raise ValueError("the penalty is defined for an nn.RNN with one layer and one direction")
    # ∂loss/∂h_t by way of output t alone. The loop below adds the paths through later steps.
    (direct,) = mg.gradients(loss, [outputs], retain_graph=True)
    h, errors = mg.raw(outputs), mg.raw(direct).astype(np.float64)  # they may underflow in float32
    if rnn.batch_first and h.ndim == 3:
        h, errors = h.swapaxes(0, 1), errors.swapaxes(0, 1)
    weight, leak = rnn.weight_hh_l0, 0 if rnn.leak is None else mg.raw(rnn.leak)

    # ∂h_t/∂h_{t−1} = diag(leak) + diag(slope_t) W, for each step but the first.
    squashed = (h[1:] - leak * h[:-1]) / (1 - leak)
    slope = (1 - squashed**2 if rnn.nonlinearity == "tanh" else squashed > 1e-6) * (1 - leak)
    errors, w = errors[1:], mg.raw(weight).astype(np.float64)
    for t in reversed(range(1, len(errors))):
        errors[t - 1] += errors[t] * leak + (errors[t] * slope[t]) @ w

    norms = np.linalg.norm(errors, axis=-1)
    # Steps that no gradient reaches are left out of the mean.
    reached: Array = (norms > 0).astype(h.dtype)
    unit = (errors / (norms + (norms == 0))[..., None]).astype(h.dtype)
    passed_back = Tensor((unit * slope).astype(h.dtype)) @ weight + Tensor(unit * leak)
    ratios: Array = np.linalg.norm(passed_back, axis=-1)
    count: Array = np.maximum(reached.sum(), 1)
    return ((ratios - 1) ** 2 * reached).sum() / count
