"""The jobs of `defaults.py`. Each module is a family of models, and has a list `JOBS`.

One with jobs on real tables also has `table_jobs(folder)`.
"""

from collections.abc import Callable
from typing import NamedTuple


class Job(NamedTuple):
    """A model with its default settings and a plain baseline, on one small data set."""

    model: str
    data: str
    measure: str
    baseline: str
    run: Callable[[int], tuple[float, float]]  # a seed -> the model's score and the baseline's
    higher_is_better: bool = True
