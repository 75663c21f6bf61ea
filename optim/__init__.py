"""Optimisers, schedules and the training loop."""

from minigrad.optim.first_order import SGD, Adam
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.schedules import linear_decay
from minigrad.optim.training import History, TrainOptions, train

__all__ = ["SGD", "Adam", "History", "Optimizer", "TrainOptions", "linear_decay", "train"]
