"""Denoising models, the corruption processes that they share, and Parzen evaluation."""

from minigrad.models.denoising.corruption import (
    Corruption,
    GaussianCorruption,
    MaskingCorruption,
    SaltAndPepperCorruption,
)
from minigrad.models.denoising.dae import DAE
from minigrad.models.denoising.gsn import GSN
from minigrad.models.denoising.parzen import parzen_bandwidth, parzen_log_likelihood

__all__ = [
    "DAE",
    "GSN",
    "Corruption",
    "GaussianCorruption",
    "MaskingCorruption",
    "SaltAndPepperCorruption",
    "parzen_bandwidth",
    "parzen_log_likelihood",
]
