"""Data sets, readers for a user's own files, and the input checks that all models share.

Everything here returns NumPy arrays on the host.
"""

from minigrad.data.checks import check_counts, check_labels, check_rows
from minigrad.data.columns import Columns, encode_labels
from minigrad.data.images import (
    Whitening,
    cifar10,
    digits,
    fashion_mnist,
    mnist,
    shapes,
    texture_mnist,
)
from minigrad.data.music import piano_rolls, write_midi
from minigrad.data.tables import TableFile, read_array, read_table

__all__ = [
    "Columns",
    "TableFile",
    "Whitening",
    "check_counts",
    "check_labels",
    "check_rows",
    "cifar10",
    "digits",
    "encode_labels",
    "fashion_mnist",
    "mnist",
    "piano_rolls",
    "read_array",
    "read_table",
    "shapes",
    "texture_mnist",
    "write_midi",
]
