"""The learning rate that the denoising models take by default."""

from minigrad import nn


def default_rate(model: nn.Module, least: float) -> float:
    """3 / fan-in, kept between `least`, which suits the published sizes, and 0.03.

    Adam moves every weight by about the rate, so a unit's input moves in proportion to its number
    of weights. Small networks can take large steps, and need them to learn in seconds.
    """
    maps = [m.weight for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    fan_in = max((weight.size // len(weight) for weight in maps), default=1)
    return min(max(3 / fan_in, least), 0.03)
