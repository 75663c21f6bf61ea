"""Training, in three parts: the optimisers, the loop around them, and hyperparameter tuning.

- **The optimisers** turn gradients into updates. `step.py` is one training step, `first_order.py`
  has SGD, Adam and RMSprop, and `second_order.py` Newton's method and natural gradient.
  `hypergradients.py` differentiates by hyperparameters. `optimizer.py` is their base class, and
  `constraints.py` has clipping and penalties.
- **The loop**, in `loop/`, is `train`. It repeats the step over batches and epochs, with schedules,
  early stopping, checkpoints and MPI.
- **Tuning**, in `tuning/`, is `search`. It chooses settings by running whole trainings as trials.
"""

from minigrad.optim.constraints import (
    clip_grad_norm_,
    clip_grad_value_,
    l1_penalty,
    l2_penalty,
    max_norm_,
)
from minigrad.optim.first_order import SGD, Adam, AdamW, RMSprop
from minigrad.optim.hypergradients import (
    T1T2,
    implicit_hypergradient,
    t1t2_hypergradient,
    unrolled_hypergradient,
)
from minigrad.optim.loop.batches import holdout_split, kfold_splits
from minigrad.optim.loop.checkpoints import History
from minigrad.optim.loop.schedules import (
    EarlyStopping,
    cosine_decay,
    exponential_decay,
    linear_decay,
    step_decay,
)
from minigrad.optim.loop.training import TrainOptions, train
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.second_order import NaturalGradient, Newton, fisher_product, hessian_product
from minigrad.optim.step import sum_parts, train_step
from minigrad.optim.tuning.ranges import Range
from minigrad.optim.tuning.search import SearchResult, Trial, search

__all__ = [
    "SGD",
    "T1T2",
    "Adam",
    "AdamW",
    "EarlyStopping",
    "History",
    "NaturalGradient",
    "Newton",
    "Optimizer",
    "RMSprop",
    "Range",
    "SearchResult",
    "TrainOptions",
    "Trial",
    "clip_grad_norm_",
    "clip_grad_value_",
    "cosine_decay",
    "exponential_decay",
    "fisher_product",
    "hessian_product",
    "holdout_split",
    "implicit_hypergradient",
    "kfold_splits",
    "l1_penalty",
    "l2_penalty",
    "linear_decay",
    "max_norm_",
    "search",
    "step_decay",
    "sum_parts",
    "t1t2_hypergradient",
    "train",
    "train_step",
    "unrolled_hypergradient",
]
