"""Converting a tensor to a Python number, a NumPy array or text, and moving it between devices."""

import copy
import operator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import devices
from minigrad.arrays.methods import ArrayMethods
from minigrad.arrays.types import HostArray


class Readable(ArrayMethods):
    """The base class of `Tensor`, with the methods that take values out of the graph or device.

    Code below the engine cannot import `Tensor`, so it recognises a tensor by this class.
    """

    __slots__ = ()

    @property
    def requires_grad(self) -> bool:
        raise NotImplementedError

    @property
    def device(self) -> str:
        return devices.device_of(self._array)

    def to(self, device: str) -> Self:
        """The tensor on `device`, "cpu" or "gpu". Gradients flow back across the move."""
        moved: Self = self._apply(devices.move, (self, device), {})
        return moved

    def numpy(self) -> HostArray:
        """A NumPy copy of the values, in C order, on the host and outside the graph."""
        return np.array(devices.asarray(self._array, "cpu"), order="C")

    def item(self) -> Any:
        """The only entry, as a Python number."""
        return self._array.item()

    def tolist(self) -> Any:
        return self._array.tolist()

    # Python and NumPy call these methods implicitly, as in `math.exp(x)`, so each could lose a
    # gradient unnoticed. `guards/leaks.py` implements them, and refuses the calls that would.

    def __float__(self) -> float:
        return float(self._apply(float, (self,), {}))

    def __complex__(self) -> complex:
        return complex(float(self.real), float(self.imag) if self.dtype.kind == "c" else 0)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        array: HostArray = self._apply(np.ndarray.__array__, (self, dtype, copy), {})
        return array

    def __copy__(self) -> Self:
        twin: Self = self._apply(copy.copy, (self,), {})
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        recipe: tuple[Any, ...] = self._apply(object.__reduce__, (self,), {})
        return recipe

    # These results are piecewise constant, or text, so there is no gradient to lose.

    def __bool__(self) -> bool:
        return bool(self._array)

    def __int__(self) -> int:
        return int(self.item())

    def __round__(self, ndigits: int | None = None) -> float:
        rounded: float = round(self.item(), ndigits)
        return rounded

    def __index__(self) -> int:
        return operator.index(self.numpy())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        if isinstance(self._array, ArrayMethods):
            return f"tensor({self._array!r})"
        parts = [np.array2string(self.numpy(), separator=", ", prefix="tensor(")]
        if self.dtype != np.float64:
            parts.append(f"dtype={self.dtype}")
        if self.device == "gpu":
            parts.append('device="gpu"')
        if self.requires_grad:
            parts.append("requires_grad=True")
        return f"tensor({', '.join(parts)})"
