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

The definition stays available as `affine.plain`, and tests compare the fast pass with it. It also
supplies the higher derivatives, so the fast pass is free to work in place on its own arrays. But
it must not write into its arguments, `g` or its result, and `backward` may be called repeatedly.

If only some entries of the result are used, the NaN guard (guards/ignored.py) differentiates the
slower definition. To avoid that, a fast pass can return a third value, a function
`masked_backward(g, wanted, used)`. Given the boolean mask of the used entries, it returns the
gradients, and for each argument the mask of its used entries.
"""

import functools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import overload

from minigrad.arrays.types import Arguments, Array, Keywords
from minigrad.core import Primitive, Rule, Tensor, hooks, recording
from minigrad.core.primitive import Gradients
from minigrad.functional.transforms import gradients


class Fused:
    """An op with a plain definition, `plain`, and optionally a `fast_pass` that runs instead."""

    def __init__(self, plain: Rule):
        self.plain = plain
        self.fast_pass: Rule | None = None
        functools.update_wrapper(self, plain, updated=())

    def fast(self, fast_pass: Rule) -> Rule:
        """Register `fast_pass(*arrays, **options)`, which returns `(result, backward)`."""
        self.fast_pass = hooks.on_define(fast_pass)
        return fast_pass

    @overload
    def __call__(self, first: Tensor, /, *args: object, **kwargs: object) -> Tensor: ...
    @overload
    def __call__(self, /, *args: object, **kwargs: object) -> Array: ...
    def __call__(self, /, *args: object, **kwargs: object) -> Array:
        op = self.plain if self.fast_pass is None else _FusedCall(self.plain, self.fast_pass)
        result: Array = op(*args, **kwargs)
        return result

    def __reduce__(self) -> str:
        return self.plain.__qualname__


def fused(plain: Rule) -> Fused:
    """Decorator for the plain definition of an op. Add its fast pass with `.fast`."""
    return Fused(plain)


class _FusedCall(Primitive):
    """One call of a fused op. It holds what the fast pass saved until its node is freed."""

    def __init__(self, plain: Rule, fast_pass: Rule):
        saved: list[Rule] = []

        def forward(*args: object, **kwargs: object) -> object:
            out, *rules = fast_pass(*args, **kwargs)
            saved.extend(map(hooks.on_define, rules))
            return out

        forward.__module__ = plain.__module__  # by which the guards tell a user's op from ours
        super().__init__(forward)
        self.name, self.plain, self.saved = plain.__name__, plain, saved

    @property
    def masked_backward(self) -> Rule | None:
        return self.saved[1] if len(self.saved) > 1 else None

    def pullback(
        self, g: Array, out: Array, wanted: Collection[int], args: Arguments, kwargs: Keywords
    ) -> Gradients:
        """Use the fast `backward`, or differentiate the definition if the pass is recorded."""
        if not isinstance(g, Tensor):
            return self.saved[0](g, wanted)
        with self.unfolded(wanted, args, kwargs) as ([result], inputs):
            return dict(zip(wanted, gradients(result, inputs, g, create_graph=True), strict=True))

    @contextmanager
    def unfolded(
        self, wanted: Collection[int], args: Arguments, kwargs: Keywords
    ) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Run the definition, and yield its result and its input for each `wanted` position."""
        args = list(args)
        with recording(True):
            for at in wanted:
                if isinstance(args[at], Tensor):
                    # A copy keeps two arguments apart even when one was computed from the other.
                    args[at] = args[at].copy()
                else:
                    args[at] = Tensor(args[at])
                    args[at].requires_grad = True
            result = self.plain(*args, **kwargs)
        yield [result], [args[at] for at in wanted]
