"""Recurrent networks as generative models, which fill gaps in text and music.

Berglund (2017), §2.6.1. Read `model.py` for the interface, `one_way.py` and `two_way.py` for the
networks, and `gaps.py` for what the strategies of Table 2.6 share.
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
