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

from minigrad.backend import Array
from minigrad.engine import Primitive, Rule, Tensor, gradients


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
        # The gradient's own graph is wanted, so differentiate the definition. Copies keep two
        # arguments apart even when they are the same tensor, or one was computed from the other.
        args = [arg.copy() if at in wanted else arg for at, arg in enumerate(args)]
        inputs = [args[at] for at in wanted]
        results = gradients(self.plain(*args, **kwargs), inputs, g, create_graph=True)
        return dict(zip(wanted, results, strict=True))
