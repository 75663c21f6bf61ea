"""Optimisers, schedules and the training loop."""

from minigrad.optim.constraints import (
    clip_grad_norm_,
    clip_grad_value_,
    l1_penalty,
    l2_penalty,
    max_norm_,
)
from minigrad.optim.first_order import SGD, Adam
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.schedules import linear_decay
from minigrad.optim.training import History, TrainOptions, train

__all__ = [
    "SGD",
    "Adam",
    "History",
    "Optimizer",
    "TrainOptions",
    "clip_grad_norm_",
    "clip_grad_value_",
    "l1_penalty",
    "l2_penalty",
    "linear_decay",
    "max_norm_",
    "train",
]
