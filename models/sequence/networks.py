"""The parts of a sequence network: readers, which summarise one side of a step, and a readout."""

from typing import Any, TypeAlias, TypedDict

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array, HostArray

# All that a reader remembers: its last input, h and perhaps c. The batch is axis 1 of each.
State: TypeAlias = list[Array]


class NetworkOptions(TypedDict, total=False):
    """The options of every recurrent sequence model, with their defaults.

    cell:      "gru", "lstm", "tanh" or "relu".
    n_layers:  1; layers of cells in each direction.
    leak:      None; leaky integration for "tanh" and "relu" cells, as in `nn.RNN`.
    shortcut:  True; the output also reads the neighbouring steps directly, so that it need not
               spend hidden units on, say, which notes are being held.
    n_readout: 0; rectified units between the states and the output, beside the linear path.
    dropout:   0; the share of the states that is hidden from the output in training.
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
    """Reads a sequence in one direction, and summarises what came *before* each step."""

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
        """The state before any step."""
        rnn, weight = self.rnn, self.rnn.weight_hh_l0
        shapes = [(1, batch, rnn.input_size)]
        shapes += [(rnn.num_layers, batch, rnn.hidden_size)] * (1 + isinstance(rnn, nn.LSTM))
        return [mg.raw(mg.zeros(shape, weight.dtype, weight.device)) for shape in shapes]

    def forward(
        self, x: Array, state: State, lengths: HostArray | None, noisy: bool
    ) -> tuple[Array, State]:
        """For x (T, B, n_inputs): the summaries (T, B, n_features), and the state after x.

        Padding comes last, so only that state needs the `lengths`. It is raw, so carrying it to the
        next call truncates backpropagation there.
        """
        last, *memory = map(Tensor, state)
        inputs, is_lstm = np.concatenate([last, x]), len(memory) == 2
        h, after = self.rnn(x, tuple(memory) if is_lstm else memory[0], lengths)
        before = nn.dropout(np.concatenate([memory[0][-1:], h[:-1]]), self.dropout, noisy)
        summaries = np.concatenate([before, inputs[:-1]], axis=-1) if self.shortcut else before
        end = -1 if lengths is None else (lengths, np.arange(len(lengths)))
        return summaries, [mg.raw(inputs)[end][None], *map(mg.raw, after if is_lstm else [after])]

    def summary(self, state: State) -> Array:
        """The summary (B, n_features) of all that has been read."""
        last, h = state[0][0], state[1][-1]
        return Tensor(np.concatenate([h, last], axis=-1) if self.shortcut else h)


def take(state: State, rows: Array) -> State:
    """The state of some rows of the batch, which may repeat."""
    return [part[:, rows] for part in state]


class Readout(nn.Module):
    """The logits of a step, apart from the model's bias, given the summaries of its sides."""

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
