"""Recurrent networks as generative models, which fill gaps in text, music and measurements.

Berglund (2017), §2.6.1. `one_way.py` and `two_way.py` have the models and their strategies, and
`gaps.py` what those share. `model.py` is the interface, and `recurrent.py` the network and `fit`.
"""

from minigrad.models.sequence.one_way import OneGram, OneWayRNN
from minigrad.models.sequence.propagation import propagation_penalty
from minigrad.models.sequence.text import Alphabet
from minigrad.models.sequence.two_way import BidirectionalNADE, BidirectionalRNN

__all__ = [
    "Alphabet",
    "BidirectionalNADE",
    "BidirectionalRNN",
    "OneGram",
    "OneWayRNN",
    "propagation_penalty",
]
