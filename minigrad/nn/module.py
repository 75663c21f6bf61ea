"""`Module`, the base of layers and models, and `Parameter`, the tensors that they learn.

The file ends with `keeps_tensors`, a decorator that only informs type checkers.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, cast, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import Array, HostArray, devices
from minigrad.core import Tensor, is_recording, raw
from minigrad.ops.creation import tensor
from minigrad.saving import migrations
from minigrad.saving.saveable import Saveable

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", covariant=True)


class _HasForward(Protocol[Arguments, Result]):
    """Tells a type checker that calling a module takes and gives what its `forward` does."""

    def forward(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result: ...


class Parameter(Tensor):
    """A tensor that a module learns. It shares memory with a tensor, and copies anything else."""

    __slots__ = ()

    def __init__(self, data: ArrayLike, requires_grad: bool = True):
        super().__init__(raw(data if isinstance(data, Tensor) else tensor(data)))
        self.requires_grad = requires_grad

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, (self.detach(), self.requires_grad)


class Module(Saveable):
    """A function with parameters. Subclass it, set attributes in `__init__`, and write `forward`.

    Attributes are found by their type: a `Parameter` is learned, any other tensor is a buffer
    (state that is saved and moved but not learned), and a `Module` is a child.
    """

    training: bool = True
    _private_buffers: tuple[str, ...] = ()  # names with a leading _ given to `register_buffer`

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(
        self: _HasForward[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{name} is a Parameter, and would no longer be trained: assign nn.Parameter(...), "
                f"or change its values with {name}.edit()[...] = values"
            )
        super().__setattr__(name, value)

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """Yield (name, module) for each attribute that is a module."""
        for name, value in vars(self).items():
            if isinstance(value, Module):
                yield name, value

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, "Module"]]:
        """Yield (dotted path, module) for this module and all below it, parents first."""
        yield prefix, self
        for name, child in self.named_children():
            yield from child.named_modules(f"{prefix}.{name}" if prefix else name)

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def _named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield (dotted path, tensor) for all parameters and buffers.

        A tied tensor, which several attributes share, comes once under each of its names.
        """
        for path, module in self.named_modules():
            for name, value in vars(module).items():
                hidden = name.startswith("_") and name not in module._private_buffers
                # A tensor with a graph is a result that `forward` has kept, not a buffer.
                buffer = isinstance(value, Tensor) and value.is_leaf and not hidden
                if buffer or isinstance(value, Parameter):
                    yield f"{path}.{name}" if path else name, value
                elif not hidden and _holds_weights(value):
                    raise TypeError(
                        f"{type(module).__name__}.{name} keeps layers or parameters in a plain "
                        f"{type(value).__name__}, where they would not be trained: use "
                        "nn.ModuleList, nn.ModuleDict or nn.ParameterList"
                    )

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Yield (dotted path, parameter) in the order of assignment. A tied one comes once."""
        seen = set()
        for name, value in self._named_tensors():
            if isinstance(value, Parameter) and id(value) not in seen:
                seen.add(id(value))
                yield name, value

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Yield (dotted path, tensor) for the state that is saved but not learned."""
        return ((name, t) for name, t in self._named_tensors() if not isinstance(t, Parameter))

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    def apply(self, function: Callable[["Module"], object]) -> Self:
        """Call `function` on every module, children first: the usual way to initialise a net."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def register_buffer(self, name: str, value: ArrayLike | None) -> None:
        """PyTorch's way to write `self.name = tensor`.

        It is needed only for a name that starts with `_`, which is otherwise not a buffer.
        """
        setattr(self, name, value if value is None or isinstance(value, Tensor) else tensor(value))
        if name.startswith("_") and name not in self._private_buffers:
            self._private_buffers += (name,)

    def state_dict(self) -> dict[str, HostArray]:
        """NumPy copies of all parameters and buffers, under PyTorch's keys."""
        return {name: value.numpy() for name, value in self._named_tensors()}

    def load_state_dict(self, arrays: Mapping[str, ArrayLike], strict: bool = True) -> None:
        """Copy `arrays` into the parameters and buffers. If one does not fit, none is changed.

        With `strict`, a missing or unexpected key is an error.
        """
        for name, value in arrays.items():
            if type(value) is Tensor and value.requires_grad and is_recording.get():
                raise RuntimeError(
                    f"{name} is tracked, and copying it would cut its gradient: to differentiate, "
                    "use nn.functional_call(module, tensors, x); to copy values, use .detach()"
                )
        arrays = dict(arrays)
        # A dict from an earlier release may lack entries that modules have gained since.
        for path, module in self.named_modules():
            prefix = f"{path}." if path else ""
            if strict or any(key.startswith(prefix) for key in arrays):
                private = {k: vars(module).get(k) for k in module._private_buffers}
                defaults = private | migrations.state_dict_defaults(module)
                arrays = {prefix + k: v for k, v in defaults.items() if v is not None} | arrays
        own = dict(self._named_tensors())
        missing, unexpected = sorted(set(own) - set(arrays)), sorted(set(arrays) - set(own))
        if strict and (missing or unexpected):
            raise ValueError(f"state dict does not fit: missing {missing}, unexpected {unexpected}")
        new = {
            name: devices.asarray(raw(arrays[name]), value.device, value.dtype)
            for name, value in own.items()
            if name in arrays
        }
        for name, array in new.items():
            if array.shape != own[name].shape:
                raise ValueError(f"{name} has shape {own[name].shape}, but got {array.shape}")
        for name, array in new.items():
            own[name].edit()[...] = array

    def train(self, mode: bool = True) -> Self:
        """Set training mode, with noise and batch statistics, in this module and all below it."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Set eval mode: no noise, and running averages in place of batch statistics."""
        return self.train(False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each `.grad` to None, or an existing one to zeros if not `set_to_none`."""
        for parameter in self.parameters():
            forget = set_to_none or parameter.grad is None
            parameter.grad = None if forget else Tensor(np.zeros_like(raw(parameter)))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def to(self, device: str | DTypeLike | None = None, dtype: DTypeLike | None = None) -> Self:
        """Move parameters and buffers to "cpu" or "gpu", or change their float type, in place."""
        if device is not None and not isinstance(device, str):
            device, dtype = None, device
        if dtype is not None and np.dtype(dtype).kind != "f":
            raise TypeError(f"a module's dtype must be a float type, not {np.dtype(dtype)}")
        for _, value in self._named_tensors():
            new_dtype = dtype if value.dtype.kind == "f" else None
            value.data = Tensor(devices.asarray(raw(value), device or value.device, new_dtype))
            value.grad = None
        return self

    def _first_float_tensor(self) -> Tensor | None:
        """The first tensor of floats in or below this module, which sets its dtype and device."""
        for value in vars(self).values():
            if isinstance(value, Module):
                value = value._first_float_tensor()
            if isinstance(value, Tensor) and value.dtype.kind == "f":
                return value
        return None

    def as_input(self, x: ArrayLike) -> Tensor:
        """Convert an array or list to a tensor of this module's dtype, on its device.

        A tensor of floats is returned as it is. One of integers or booleans is converted too.
        """
        if isinstance(x, Tensor) and x.dtype.kind in "fc":
            return x
        like = self._first_float_tensor()
        if like is not None:
            return tensor(x, like.dtype, like.device)
        keeps_type = devices.is_array(x) and x.dtype.kind == "f"
        return tensor(x, None if keeps_type else np.float32)

    def __repr__(self) -> str:
        own = vars(self)
        shown = [
            f"{name}={own[name]!r}"
            for name, parameter in inspect.signature(type(self)).parameters.items()
            if isinstance(own.get(name), int | float | str | tuple)
            and own[name] not in (parameter.default, (parameter.default,) * 2)
        ]
        lines = [
            f"({name}): {child!r}".replace("\n", "\n  ") for name, child in self.named_children()
        ]
        body = "".join(f"\n  {line}" for line in lines) + ("\n" if lines else "")
        return f"{type(self).__name__}({', '.join(shown)}{body})"


def _holds_weights(value: object) -> bool:
    """Whether `value` is a plain container with a module or a parameter in it, at any depth."""
    if not isinstance(value, list | tuple | set | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return any(isinstance(item, Module | Parameter) or _holds_weights(item) for item in items)


# -------------------------------------------------------------------------------- for type checkers


Options = ParamSpec("Options")


class KeepsTensors(Protocol[Options]):
    """The type of a function that returns a tensor if its first argument is a tensor."""

    @overload
    def __call__(self, x: Tensor, /, *args: Options.args, **kwargs: Options.kwargs) -> Tensor: ...
    @overload
    def __call__(self, x: ArrayLike, /, *args: Options.args, **kwargs: Options.kwargs) -> Array: ...


def keeps_tensors(function: Callable[Concatenate[Any, Options], Array]) -> KeepsTensors[Options]:
    """Tell type checkers that `function` returns a tensor for a tensor. It changes nothing."""
    return cast(KeepsTensors[Options], function)
