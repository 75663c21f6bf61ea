"""Models that learn by denoising: the DAE, the GSN, the Ladder network and Tagger.

Read gsn.py, ladder.py and tagger.py for the equations. The file beside each, named *_fitting.py,
has the public class with its options, defaults and `fit`.
"""

from minigrad.models.denoising.corruption import (
    Corruption,
    GaussianCorruption,
    MaskingCorruption,
    SaltAndPepperCorruption,
)
from minigrad.models.denoising.evaluation import (
    adjusted_mutual_information,
    parzen_bandwidth,
    parzen_log_likelihood,
    top_k_error,
)
from minigrad.models.denoising.gsn_fitting import DAE, GSN
from minigrad.models.denoising.ladder_fitting import Ladder
from minigrad.models.denoising.tagger_fitting import Tagger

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
