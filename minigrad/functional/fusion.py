"""Fused ops: a plain definition to read, and a hand-written pass that computes it faster.

    @fused
    def affine(x, weight, bias):            # the definition, in differentiable ops
        return x @ weight.T + bias

    @affine.fast
    def _(x, weight, bias):                 # the same on raw arrays, as one node of the graph
        out = x @ weight.T
        out += bias
        def backward(g, wanted):            # a gradient for each position in `wanted`
            return g @ weight if 0 in wanted else None, g.T @ x, g.sum(axis=0)
        return out, backward

The definition is the test oracle of the fast pass, as `affine.plain`. It also supplies the higher
derivatives, so the fast pass is free to work in place. It must not write into its arguments, `g`
or its result, and `backward` may be called more than once.
"""

import functools
from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import Primitive, Rule, Tensor, gradients, raw, recording


class Fused:
    """An op with a plain definition, `plain`, and perhaps a fast one."""

    def __init__(self, plain: Rule):
        self.plain = plain
        self.fast_pass: Rule | None = None
        functools.update_wrapper(self, plain, updated=())

    def fast(self, fast_pass: Rule) -> Rule:
        """Register `fast_pass(*arrays, **options)`, which returns `(result, backward)`."""
        self.fast_pass = fast_pass
        return fast_pass

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        if self.fast_pass is None:
            return self.plain(*args, **kwargs)
        return _FusedCall(self.plain, self.fast_pass)(*args, **kwargs)


def fused(plain: Rule) -> Fused:
    """Decorator for the plain definition of an op. Add its fast pass with `.fast`."""
    return Fused(plain)


class _FusedCall(Primitive):
    """One call of a fused op. It holds what the fast pass saved until its node is freed."""

    def __init__(self, plain: Rule, fast_pass: Rule):
        saved: list[Rule] = []

        def forward(*args: Any, **kwargs: Any) -> Array:
            out, backward = fast_pass(*args, **kwargs)
            saved.append(backward)
            return out

        super().__init__(forward)
        self.name, self.plain, self.saved = plain.__name__, plain, saved

    def pullback(self, g: Array, out: Array, wanted: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(g, Tensor):
            return self.saved[0](g, wanted)
        return self._through_definition(g, wanted, args, kwargs)

    def guarded_pullback(self, g: Array, out: Array, wanted: Any, args: Any, kwargs: Any) -> Any:
        """If an ignored row brought a NaN into the fast pass, let the definition's ops drop it."""
        with np.errstate(invalid="ignore"):
            results = self.pullback(g, out, wanted, args, kwargs)
        found = [raw(results[at]) for at in wanted if results[at] is not None]
        if devices.device_of(raw(g)) == "gpu" or all(map(devices.surely_finite, found)):
            return results
        return self._through_definition(g, wanted, args, kwargs, guarded=True)

    def _through_definition(
        self, g: Array, wanted: Any, args: Any, kwargs: Any, guarded: bool = False
    ) -> Any:
        higher_order, args = isinstance(g, Tensor), list(args)
        with recording(True):
            for at in wanted:
                # Copies keep two arguments apart even when one was computed from the other.
                args[at] = args[at].copy() if higher_order else Tensor(args[at])
                if not higher_order:
                    args[at].requires_grad = True
            out = self.plain(*args, **kwargs)
            out = out[...] if guarded else out  # indexing switches the guard on
        results = gradients(out, [args[at] for at in wanted], g, create_graph=higher_order)
        return dict(zip(wanted, results, strict=True))
