"""The models of the two texts. `Model` lists the verbs that they share."""

from minigrad.models.denoising import *  # noqa: F403
from minigrad.models.energy import *  # noqa: F403
from minigrad.models.model import Model as Model
from minigrad.models.sequence import *  # noqa: F403
from minigrad.models.sfnn import SFNN as SFNN
from minigrad.models.transformed import TransformedMLP as TransformedMLP
