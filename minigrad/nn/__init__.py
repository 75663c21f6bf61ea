"""Layers and losses, with PyTorch's names, arguments and state-dict keys."""

from minigrad.nn.containers import ModuleDict, ModuleList, ParameterList, Sequential
from minigrad.nn.linear import Linear
from minigrad.nn.module import Module, Parameter

__all__ = [
    "Linear",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "ParameterList",
    "Sequential",
]
