"""Layers and losses, with PyTorch's names, arguments and state-dict keys."""

from minigrad.arrays.bounds import deferred_checks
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
from minigrad.nn.attention import MultiheadAttention, scaled_dot_product_attention
from minigrad.nn.cells import GRUCell, LSTMCell, RNNCell
from minigrad.nn.containers import ModuleDict, ModuleList, ParameterList, Sequential
from minigrad.nn.conv_modules import Conv1d, Conv2d, ConvTranspose2d
from minigrad.nn.convolution import conv1d, conv2d, conv_transpose2d
from minigrad.nn.labels import one_hot
from minigrad.nn.linear import Embedding, Linear
from minigrad.nn.loss_modules import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    GaussianNLLLoss,
    HuberLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
)
from minigrad.nn.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    gaussian_nll_loss,
    huber_loss,
    l1_loss,
    mse_loss,
    nll_loss,
)
from minigrad.nn.module import Module, Parameter
from minigrad.nn.noise import Dropout, GaussianNoise, dropout, gaussian_noise
from minigrad.nn.normalization import (
    BatchNorm1d,
    BatchNorm2d,
    GroupNorm,
    LayerNorm,
    RMSNorm,
    standardize,
)
from minigrad.nn.pooling import AvgPool2d, MaxPool2d, avg_pool2d, max_pool2d
from minigrad.nn.recurrent import GRU, LSTM, RNN
from minigrad.nn.reshaping import Flatten, Identity, Unflatten
from minigrad.nn.substitution import functional_call

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GaussianNLLLoss",
    "GaussianNoise",
    "GroupNorm",
    "HuberLoss",
    "Identity",
    "L1Loss",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "NLLLoss",
    "Parameter",
    "ParameterList",
    "RMSNorm",
    "RNNCell",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "Unflatten",
    "avg_pool2d",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv_transpose2d",
    "cross_entropy",
    "deferred_checks",
    "dropout",
    "elu",
    "functional_call",
    "gaussian_nll_loss",
    "gaussian_noise",
    "gelu",
    "huber_loss",
    "init",
    "l1_loss",
    "leaky_relu",
    "max_pool2d",
    "mse_loss",
    "nll_loss",
    "one_hot",
    "scaled_dot_product_attention",
    "silu",
    "standardize",
]
