"""minigrad: reverse-mode automatic differentiation on NumPy or CuPy. Start at `core/`."""

import os as _os
from importlib import import_module as _import
from typing import TYPE_CHECKING

# In a source checkout, optim/ and models/ lie beside this package instead of inside it.
if not _os.path.isdir(_os.path.join(__path__[0], "optim")):
    __path__.append(_os.path.dirname(__path__[0]))

from minigrad import guards as guards  # first: defining an op already calls one of its hooks

# isort: split
from minigrad import distributions, random
from minigrad import ops as ops
from minigrad.arrays.devices import DeviceError, get_device, set_device
from minigrad.core import Tensor, implements, no_grad, primitive, raw
from minigrad.functional.batching import vmap
from minigrad.functional.checkpointing import checkpoint
from minigrad.functional.fusion import fused
from minigrad.functional.inspection import gradcheck, to_dot
from minigrad.functional.jacobians import hessian, hvp, jacobian, jvp, vjp
from minigrad.functional.transforms import grad, gradients, value_and_grad
from minigrad.functional.trees import flatten
from minigrad.guards.anomaly import detect_anomaly
from minigrad.ops.creation import full, ones, tensor, zeros
from minigrad.ops.indexing import replace
from minigrad.ops.special import log_softmax, logsumexp, relu, sigmoid, softmax, softplus
from minigrad.random import seed
from minigrad.saving.saveable import Saveable
from minigrad.saving.storage import load, save

if TYPE_CHECKING:
    from minigrad import data, models, nn, optim, stochastic
    from minigrad.replay.jit import jit
else:

    def __getattr__(name: str) -> object:
        """Import the larger subpackages at their first use, to keep `import minigrad` quick."""
        if name not in __all__:
            raise AttributeError(f"module 'minigrad' has no attribute {name!r}")
        if name == "jit":
            return _import("minigrad.replay.jit").jit
        return _import(f"minigrad.{name}")


__version__ = "0.3.0.dev0"

__all__ = [
    "DeviceError",
    "Saveable",
    "Tensor",
    "checkpoint",
    "data",
    "detect_anomaly",
    "distributions",
    "flatten",
    "full",
    "fused",
    "get_device",
    "grad",
    "gradcheck",
    "gradients",
    "hessian",
    "hvp",
    "implements",
    "jacobian",
    "jit",
    "jvp",
    "load",
    "log_softmax",
    "logsumexp",
    "models",
    "nn",
    "no_grad",
    "ones",
    "optim",
    "primitive",
    "random",
    "raw",
    "relu",
    "replace",
    "save",
    "seed",
    "set_device",
    "sigmoid",
    "softmax",
    "softplus",
    "stochastic",
    "tensor",
    "to_dot",
    "value_and_grad",
    "vjp",
    "vmap",
    "zeros",
]
