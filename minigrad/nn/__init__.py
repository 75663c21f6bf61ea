"""Layers and losses, with PyTorch's names, arguments and state-dict keys."""

from minigrad.nn import init
from minigrad.nn.activations import (
    ELU,
    GELU,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
    elu,
    gelu,
    leaky_relu,
    silu,
)
from minigrad.nn.containers import ModuleDict, ModuleList, ParameterList, Sequential
from minigrad.nn.labels import deferred_checks, one_hot
from minigrad.nn.linear import Embedding, Linear
from minigrad.nn.loss_modules import (
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    GaussianNLLLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
)
from minigrad.nn.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    gaussian_nll_loss,
    l1_loss,
    mse_loss,
    nll_loss,
)
from minigrad.nn.module import Module, Parameter
from minigrad.nn.noise import Dropout, GaussianNoise, dropout, gaussian_noise
from minigrad.nn.reshaping import Flatten, Identity, Unflatten

__all__ = [
    "ELU",
    "GELU",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "GaussianNLLLoss",
    "GaussianNoise",
    "Identity",
    "L1Loss",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "Module",
    "ModuleDict",
    "ModuleList",
    "NLLLoss",
    "Parameter",
    "ParameterList",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "Unflatten",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "deferred_checks",
    "dropout",
    "elu",
    "gaussian_nll_loss",
    "gaussian_noise",
    "gelu",
    "init",
    "l1_loss",
    "leaky_relu",
    "mse_loss",
    "nll_loss",
    "one_hot",
    "silu",
]
