"""Generated images of several objects, with the true grouping of their pixels (Greff et al. 2016).

A grouping has a number for each pixel: the object that it shows, or −1 if that is ambiguous.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minigrad.data.checks import check_counts, check_labels, check_rows

_SQUARE = """
    #######
    #######
    ##...##
    ##...##
    ##...##
    #######
    #######
"""
_TRIANGLE = """
    .....##.....
    ....####....
    ...######...
    ..###..###..
    .###....###.
    ############
    ############
"""


def shapes(n_images: int, seed: int = 0) -> tuple[NDArray[np.float32], NDArray[np.int8]]:
    """Binary 20×20 images of three shapes each: squares, and triangles that point up or down.

    Returns the images and their groupings, both (n_images, 400). The background, and pixels where
    shapes overlap, belong to no group.
    """
    check_counts(n_images=n_images)
    square, triangle = (
        np.array([list(row) for row in drawing.split()]) == "#" for drawing in (_SQUARE, _TRIANGLE)
    )
    placements = [_everywhere(sprite, 20) for sprite in (square, triangle, triangle[::-1])]
    chances = np.concatenate([np.full(len(p), 1 / (3 * len(p))) for p in placements])
    chosen = np.random.default_rng(seed).choice(len(chances), (n_images, 3), p=chances)
    objects = np.concatenate(placements)[chosen]
    cover = objects.sum(axis=1, dtype=np.int8)
    groups = np.where(cover == 1, objects.argmax(axis=1), -1)
    return (cover > 0).astype(np.float32), groups.astype(np.int8)


def _everywhere(sprite: NDArray[np.bool], side: int) -> NDArray[np.bool]:
    """The sprite at each position that lies wholly inside the image, one flat image to a row."""
    down, across = side - sprite.shape[0], side - sprite.shape[1]
    return np.array(
        [
            np.pad(sprite, [(top, down - top), (left, across - left)]).ravel()
            for top, left in np.ndindex(down + 1, across + 1)
        ]
    )


def texture_mnist(
    images: ArrayLike, labels: ArrayLike, n_digits: int = 2, seed: int = 0
) -> tuple[NDArray[np.float32], NDArray[np.int64], NDArray[np.int8]]:
    """TextureMNIST1 or 2 (Berglund 2017, §2.5): textured digits on a textured background.

    `images` are n rows of 28×28 grey levels in [0, 1]. Each layer of a new image has a different
    one of 20 textures, which are the same for every seed. Of two digits, the front one is moved 2
    pixels up and left, and the other 2 down and right. Returns the images (n, 784), their labels
    (n, n_digits), front first, and their groupings (n, 784), where 0 is the background and digit
    i is i + 1. A pixel belongs to the layer that makes up over 90% of it.
    """
    if n_digits not in (1, 2):
        raise ValueError(f"n_digits must be 1 or 2, got {n_digits}")
    digits = check_rows(images, 784, unit_interval=True, name="images").reshape(-1, 28, 28)
    n, rng = len(digits), np.random.default_rng(seed)
    labels = check_labels(labels, n, 10, allow_unlabelled=True)

    crops = np.lib.stride_tricks.sliding_window_view(_textures(), (28, 28), axis=(1, 2))
    textures = rng.random((n, len(crops))).argsort(axis=1)  # column i is for layer i
    orders = [rng.permutation(n) for _ in range(n_digits)]

    def texture(layer: int) -> NDArray[np.float32]:
        return np.asarray(crops[textures[:, layer], *rng.integers(crops.shape[1], size=(2, n))])

    # From the front to the back, each layer takes its share of what is still uncovered.
    result, groups = np.zeros((n, 28, 28), np.float32), np.full((n, 28, 28), -1, np.int8)
    uncovered = np.ones_like(result)
    for layer, shift in enumerate([0] if n_digits == 1 else [-2, 2], start=1):
        window = slice(2 - shift, 30 - shift)
        moved = np.pad(digits[orders[layer - 1]], [(0, 0), (2, 2), (2, 2)])[:, window, window]
        visible = uncovered * moved
        result += visible * texture(layer)
        groups[visible > 0.9] = layer
        uncovered -= visible
    result += uncovered * texture(0)
    groups[uncovered > 0.9] = 0
    chosen = np.stack([labels[order] for order in orders], axis=1)
    return result.clip(0, 1).reshape(n, -1), chosen, groups.reshape(n, -1)


def _textures() -> NDArray[np.float32]:
    """20 plane waves of 38×38, each scaled to [0, 1]."""
    waves = [(f, i + g) for i, f in enumerate([4, 10, 21, 32, 37]) for g in (0, 4, 8, 12)]
    phases = np.random.default_rng(0).random((len(waves), 1, 1))
    textures = np.cos(2 * np.pi * (np.tensordot(waves, np.indices((38, 38)), 1) / 38 + phases))
    textures -= textures.min(axis=(1, 2), keepdims=True)
    textures /= textures.max(axis=(1, 2), keepdims=True)
    return np.asarray(textures, np.float32)
