"""Optimisers, schedules and the training loop."""

from minigrad.optim.checkpoints import History
from minigrad.optim.constraints import (
    clip_grad_norm_,
    clip_grad_value_,
    l1_penalty,
    l2_penalty,
    max_norm_,
)
from minigrad.optim.curvature import fisher_product, hessian_product
from minigrad.optim.early_stopping import EarlyStopping
from minigrad.optim.first_order import SGD, Adam, AdamW, RMSprop
from minigrad.optim.hypergradients import (
    implicit_hypergradient,
    t1t2_hypergradient,
    unrolled_hypergradient,
)
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.outer_loop import SearchResult, Trial, search
from minigrad.optim.ranges import Range
from minigrad.optim.schedules import cosine_decay, exponential_decay, linear_decay, step_decay
from minigrad.optim.second_order import NaturalGradient, Newton
from minigrad.optim.splits import holdout_split, kfold_splits
from minigrad.optim.step import sum_parts, train_step
from minigrad.optim.t1t2 import T1T2
from minigrad.optim.training import TrainOptions, train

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
