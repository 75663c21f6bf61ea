"""Recurrent networks as generative models, which fill gaps in text, music and measurements.

Read `strategies.py` first: it has the methods of Berglund (2017), §2.6.1, and their losses.

    rnns.py                 the models
    recurrent.py            their layers, and `fit`, which trains on the batches of windows.py
    model.py                `fill`, `impute` and `gap_log_likelihood`, with their input checks
    batched.py, gaps.py     the strategies again, for many gaps at once
    outputs.py, series.py   the distributions of a step: symbols, keys and real numbers
    seasons.py              the periodic part of a real-valued series
"""

from minigrad.models.sequence.outputs import Alphabet
from minigrad.models.sequence.recurrent import propagation_penalty
from minigrad.models.sequence.rnns import BidirectionalNADE, BidirectionalRNN, OneGram, OneWayRNN

__all__ = [
    "Alphabet",
    "BidirectionalNADE",
    "BidirectionalRNN",
    "OneGram",
    "OneWayRNN",
    "propagation_penalty",
]
