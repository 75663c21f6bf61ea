"""The models of the two texts. `Model` describes the methods that they share."""

from minigrad.models.denoising import (
    DAE,
    GSN,
    Corruption,
    GaussianCorruption,
    Ladder,
    MaskingCorruption,
    SaltAndPepperCorruption,
    Tagger,
    adjusted_mutual_information,
    parzen_bandwidth,
    parzen_log_likelihood,
    top_k_error,
)
from minigrad.models.energy import DBM, DBN, RBM, BoltzmannMachine
from minigrad.models.model import FitOptions, Model, Recipe
from minigrad.models.scalers import Standardizer
from minigrad.models.sequence import (
    Alphabet,
    BidirectionalNADE,
    BidirectionalRNN,
    OneGram,
    OneWayRNN,
    propagation_penalty,
)
from minigrad.models.sfnn_fitting import SFNN
from minigrad.models.transformed import TransformedMLP

__all__ = [
    "DAE",
    "DBM",
    "DBN",
    "GSN",
    "RBM",
    "SFNN",
    "Alphabet",
    "BidirectionalNADE",
    "BidirectionalRNN",
    "BoltzmannMachine",
    "Corruption",
    "FitOptions",
    "GaussianCorruption",
    "Ladder",
    "MaskingCorruption",
    "Model",
    "OneGram",
    "OneWayRNN",
    "Recipe",
    "SaltAndPepperCorruption",
    "Standardizer",
    "Tagger",
    "TransformedMLP",
    "adjusted_mutual_information",
    "parzen_bandwidth",
    "parzen_log_likelihood",
    "propagation_penalty",
    "top_k_error",
]
