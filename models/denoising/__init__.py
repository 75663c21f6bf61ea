"""Denoising models, the corruption processes that they share, and Parzen evaluation."""

from minigrad.models.denoising.corruption import (
    Corruption,
    GaussianCorruption,
    MaskingCorruption,
    SaltAndPepperCorruption,
)
from minigrad.models.denoising.dae import DAE
from minigrad.models.denoising.grouping_scores import adjusted_mutual_information, top_k_error
from minigrad.models.denoising.gsn import GSN
from minigrad.models.denoising.ladder import Ladder
from minigrad.models.denoising.parzen import parzen_bandwidth, parzen_log_likelihood
from minigrad.models.denoising.tagger import Tagger

__all__ = [
    "DAE",
    "GSN",
    "Corruption",
    "GaussianCorruption",
    "Ladder",
    "MaskingCorruption",
    "SaltAndPepperCorruption",
    "Tagger",
    "adjusted_mutual_information",
    "parzen_bandwidth",
    "parzen_log_likelihood",
    "top_k_error",
]
