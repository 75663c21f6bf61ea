"""The encoder and decoder of a Ladder network (Berglund 2017, Figure 2.5), without any cost.

`Ladder` trains it to denoise its own layers. `Tagger` uses it as the map that it iterates.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad import nn
from minigrad.arrays import Array
from minigrad.models.denoising.combinator import EPS, Combinator, batch_axes, per_unit
from minigrad.models.denoising.ladder_layers import Layer, input_shape


def normalize(x: Array, norm: str = "batch") -> Array:
    """Mean 0 and variance 1 (Eq. 2.29), for each unit ("batch") or for each row ("layer")."""
    return nn.standardize(x, batch_axes(x) if norm == "batch" else tuple(range(1, x.ndim)), EPS)


class Pass(NamedTuple):
    """One trip up the encoder. Both lists have an entry for each layer, the input first."""

    before: list[Array]  # W h, before normalisation
    z: list[Array]  # normalised and, in a corrupted pass, with noise
    logits: Array


class Rung(nn.Module):
    """One layer of the encoder: z = N(W h), then h = φ(γ·(z + β)) (Eqs. 2.27 and 2.28).

    γ would change nothing before a rectifier and a normalisation, so only the top layer has it.
    Pooling layers have no φ, and so no β.
    """

    def __init__(
        self, up: nn.Module, shift: nn.Parameter | None, gain: nn.Parameter | None, dense: bool
    ):
        self.up, self.shift, self.gain, self.dense = up, shift, gain, dense

    def forward(self, batches: Sequence[Array]) -> list[Array]:
        """W h for each batch. A dense layer takes them in one product, which is faster."""
        if self.dense:
            batches = [h.reshape(len(h), -1) if h.ndim > 2 else h for h in batches]
        if len(batches) == 1 or not self.dense:
            return [self.up(h) for h in batches]
        out = self.up(np.concatenate(batches))
        edges = itertools.accumulate(map(len, batches), initial=0)
        return [out[start:end] for start, end in itertools.pairwise(edges)]


class LadderNetwork(nn.Module):
    """`sizes` is the input's size and then the layers, as in `ladder_layers`.

    The decoder reaches down to layer `lowest`; with None there is no decoder. The rectifiers have
    slope `leak` below 0, and the top layer is a softmax.
    """

    def __init__(
        self,
        sizes: Sequence[Any],
        *,
        lowest: int | None = 0,
        norm: str = "batch",
        leak: float = 0.0,
        output_gain: bool = True,
        bounded: bool = False,
        device: str | None = None,
        dtype: Any = np.float32,
    ):
        if len(sizes) < 2:
            raise ValueError(f"sizes needs the input and at least one layer, got {sizes!r}")
        if norm not in ("batch", "layer"):
            raise ValueError(f'norm must be "batch" or "layer", not {norm!r}')
        self.norm, self.leak, self.shapes = norm, leak, [input_shape(sizes[0])]
        layers = []
        for description in sizes[1:]:
            layers.append(Layer(description, self.shapes[-1], device, dtype))
            self.shapes.append(layers[-1].shape)
        if len(self.shapes[-1]) != 1:
            raise ValueError(f'the top layer must be a number of units or "mean", not {sizes[-1]}')

        # The encoder is drawn first, so that a seed gives the same one whatever the decoder.
        self.encoder = nn.ModuleList()
        for layer in layers:
            top, units = layer is layers[-1], per_unit(layer.shape)
            shift = nn.Parameter(mg.zeros(units, dtype, device))
            gain = nn.Parameter(mg.ones(units, dtype, device)) if top and output_gain else None
            linear = layer.kind in ("pool", "mean") and not top
            dense = layer.kind == "dense"
            self.encoder.append(Rung(layer.up(), None if linear else shift, gain, dense))
        lowest = len(sizes) if lowest is None else lowest
        # By layer number: decoder[l] maps layer l + 1 down to layer l.
        self.decoder = nn.ModuleDict({str(n): layers[n].down() for n in range(lowest, len(layers))})
        self.combinators = nn.ModuleDict()
        for n in range(lowest, len(sizes)):
            self.combinators[str(n)] = Combinator(self.shapes[n], bounded, device, dtype)

    def encode(
        self, batches: Sequence[Array], to_z: Callable[[int, int, Array], Array] | None = None
    ) -> list[Pass]:
        """One pass for each batch. They share the weights, but not their batch statistics.

        `to_z(batch number, layer, before)` makes z, and is the place to add noise. By default it
        normalises every layer but the input.
        """
        to_z = to_z or (lambda _, layer, a: normalize(a, self.norm) if layer else a)
        befores = [list(batches)]
        zs = [[to_z(number, 0, x) for number, x in enumerate(batches)]]
        hs = zs[0]
        for layer, rung in enumerate(self.encoder, start=1):
            befores.append(rung(hs))
            zs.append([to_z(number, layer, a) for number, a in enumerate(befores[-1])])
            hs = [self._activate(rung, z, top=layer == len(self.shapes) - 1) for z in zs[-1]]
        return [Pass([a[n] for a in befores], [z[n] for z in zs], h) for n, h in enumerate(hs)]

    def _activate(self, rung: Rung, z: Array, top: bool) -> Array:
        if rung.shift is None:
            return z
        z = z + rung.shift
        if top:
            return z if rung.gain is None else z * rung.gain
        return nn.leaky_relu(z, self.leak) if self.leak else mg.relu(z)

    def decode(self, noisy: Pass) -> dict[int, Array]:
        """ẑ by layer. Each is made from the layer's z̃ and from ẑ of the layer above."""
        denoised: dict[int, Array] = {}
        for name in reversed(list(self.combinators)):
            layer = int(name)
            if denoised:
                above = self.decoder[name](denoised[layer + 1])
            else:
                above = mg.softmax(noisy.logits)
            z = noisy.z[layer]
            u = normalize(above.reshape(z.shape), self.norm)
            denoised[layer] = self.combinators[name](z, u)
        return denoised
