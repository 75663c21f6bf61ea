"""Image sets, and the preprocessing that the papers apply to them.

The labelled sets are the bundled 8×8 digits, MNIST, Fashion-MNIST and CIFAR-10. `Whitening` is the
Ladder paper's contrast normalisation and ZCA for CIFAR-10. `shapes` and `texture_mnist` generate
scenes of several objects with their true grouping (Greff et al. 2016): for each pixel, the number
of the object that it shows, or −1 if that is ambiguous.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minigrad.arrays import HostArray
from minigrad.data.checks import as_numbers, check_counts, check_labels, check_rows, flatten
from minigrad.data.files import FilePath, download, read_bytes
from minigrad.saving.saveable import Saveable

# ------------------------------------------------------------------------------------------- images

Labelled: TypeAlias = tuple[NDArray[np.float32], NDArray[np.int64]]

ADDRESSES = {
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "fashion-mnist": "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
    "cifar-10": "https://www.cs.toronto.edu/~kriz/",
}
MD5 = {
    ("mnist", "train-images-idx3-ubyte.gz"): "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    ("mnist", "train-labels-idx1-ubyte.gz"): "d53e105ee54ea40749a09fcbcd1e9432",
    ("mnist", "t10k-images-idx3-ubyte.gz"): "9fb629c4189551a2d022fa330f9573f3",
    ("mnist", "t10k-labels-idx1-ubyte.gz"): "ec29112dd5afa0611ce80d1b7f02629c",
    ("fashion-mnist", "train-images-idx3-ubyte.gz"): "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    ("fashion-mnist", "train-labels-idx1-ubyte.gz"): "25c81989df183df01b3e8a0aad5dffbe",
    ("fashion-mnist", "t10k-images-idx3-ubyte.gz"): "bef4ecab320f06d8554ea6380940ec79",
    ("fashion-mnist", "t10k-labels-idx1-ubyte.gz"): "bb300cfdad3c16e7a12a480ee83cd310",
    ("cifar-10", "cifar-10-binary.tar.gz"): "c32a1d4ab5d03f1284b67883e8d87530",
}


def digits() -> Labelled:
    """UCI's 8×8 handwritten digits (Alpaydin and Kaynak 1998, CC BY 4.0), bundled.

    Returns images (1797, 64), float32 in [0, 1], and their labels, int64 from 0 to 9.
    """
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), np.float32, delimiter=",")
    return table[:, :-1] / np.float32(16), table[:, -1].astype(np.int64)


def mnist(split: str = "train", folder: FilePath | None = None) -> Labelled:
    """MNIST's "train" or "test" images (N, 784), float32 in [0, 1], and their int64 labels.

    `folder` holds the IDX files, gzipped or not. Without it they are downloaded, once.

    Their names are `train-images-idx3-ubyte`, `train-labels-idx1-ubyte` and the same with `t10k-`;
    `.idx` may stand for `-idx`. Only downloads are held to a checksum. pooch announces each on
    stderr, unless you set its logger's level to "WARNING".
    """
    return _idx_set("mnist", split, folder)


def fashion_mnist(split: str = "train", folder: FilePath | None = None) -> Labelled:
    """Fashion-MNIST, which has the same files and shapes as `mnist`."""
    return _idx_set("fashion-mnist", split, folder)


def cifar10(split: str = "train", folder: FilePath | None = None) -> Labelled:
    """CIFAR-10's "train" or "test" images (N, 3, 32, 32), float32 in [0, 1], and their labels.

    `folder` holds the binary version, or just some of its five training batches. Without it the
    archive is downloaded, once.
    """
    training = [f"data_batch_{number}.bin" for number in range(1, 6)]
    names = training if _is_train(split) else ["test_batch.bin"]
    if folder is None:
        import tarfile

        with tarfile.open(_fetch("cifar-10", "cifar-10-binary.tar.gz")) as archive:
            contents = {
                member.name: file.read()
                for member in archive
                if Path(member.name).name in names and (file := archive.extractfile(member))
            }
    else:
        names += [f"cifar-10-batches-bin/{name}" for name in names]
        found = _find(folder, names)
        contents = {str(p): p.read_bytes() for p in found if p.parent == found[0].parent}
    records = np.concatenate([_cifar_records(contents.pop(n), n) for n in sorted(contents)])
    return _to_unit(records[:, 1:]).reshape(-1, 3, 32, 32), records[:, 0].astype(np.int64)


def _cifar_records(content: bytes, name: str) -> NDArray[np.uint8]:
    """A batch is a run of records: a label byte, then the red, green and blue planes."""
    size = 1 + 3 * 32 * 32
    if not content or len(content) % size:
        raise ValueError(
            f"{name} is truncated or is not a CIFAR-10 binary batch: "
            f"it has {len(content)} bytes, and an image takes {size}"
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, size)
    _check_ten_classes(records[:, 0], name)
    return records


def _idx_set(collection: str, split: str, folder: FilePath | None) -> Labelled:
    """Images (n, 784) and labels (n,) of a set in MNIST's file format."""

    def locate(name: str) -> Path:
        if folder is None:
            return _fetch(collection, f"{name}.gz")
        spellings = (name, name.replace("-idx", ".idx"))
        return _find(folder, [stem + suffix for stem in spellings for suffix in ("", ".gz")])[0]

    prefix = "train" if _is_train(split) else "t10k"
    image_path = locate(f"{prefix}-images-idx3-ubyte")
    label_path = locate(f"{prefix}-labels-idx1-ubyte")
    images, labels = _read_idx(image_path, (28, 28)), _read_idx(label_path, ())
    if len(images) != len(labels):
        raise ValueError(
            f"{image_path} has {len(images)} images, but {label_path} has {len(labels)} labels"
        )
    _check_ten_classes(labels, str(label_path))
    return _to_unit(images).reshape(-1, 784), labels.astype(np.int64)


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """An IDX file: 0, 0, 8 (for bytes), the number of axes, their big-endian sizes, the data."""
    content = read_bytes(path)
    axes = 1 + len(item_shape)
    start = 4 + 4 * axes
    if content[:4] != bytes([0, 0, 8, axes]):
        kind = "images" if item_shape else "labels"
        raise ValueError(f"{path} is not an IDX file of {kind}: it starts with {content[:8]!r}")
    if len(content) < start:
        raise ValueError(f"{path} is truncated within its header")
    shape = tuple(np.frombuffer(content, ">u4", axes, offset=4).tolist())
    if shape[1:] != item_shape:
        raise ValueError(f"{path} holds images of shape {shape[1:]}, not {item_shape}")
    if len(content) - start != math.prod(shape):
        raise ValueError(
            f"{path} is truncated or damaged: its header promises {math.prod(shape)} bytes of "
            f"data, but {len(content) - start} follow"
        )
    if not shape[0]:
        raise ValueError(f"{path} is empty")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def _find(folder: FilePath, names: list[str]) -> list[Path]:
    """The paths of those `names` that exist in `folder`. It is an error if none does."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder")
    if found := [root / name for name in names if (root / name).is_file()]:
        return found
    raise FileNotFoundError(f"{root} holds none of these files: {', '.join(names)}")


def _fetch(collection: str, name: str) -> Path:
    return download(ADDRESSES[collection] + name, MD5[collection, name], collection)


def _is_train(split: str) -> bool:
    if split not in ("train", "test"):
        raise ValueError(f'split must be "train" or "test", not {split!r}')
    return split == "train"


def _check_ten_classes(labels: NDArray[np.uint8], name: str) -> None:
    if labels.max() > 9:
        raise ValueError(f"{name} is damaged or from another data set: it has label {labels.max()}")


def _to_unit(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    scaled: NDArray[np.float32] = np.divide(pixels, 255, dtype=np.float32)  # no float64 on the way
    return scaled


# ---------------------------------------------------------------------------------------- whitening

_CHUNK = 2048  # images handled at a time, in float64
_MOST_VALUES = 16384  # per image: the covariance then takes 2 GB


class Whitening(Saveable):
    """Fit on training images, then call on any images of the same shape.

        whiten = Whitening(train)
        train, test = whiten(train), whiten(test)

    Each image loses its own mean and is scaled to L2 norm `norm`. With μ and C the mean and the
    covariance of the training images after that step, x becomes (x − μ)(C + ridge·I)^(−1/2).
    `mean` is μ and `matrix` is that inverse square root.
    """

    def __init__(self, train: ArrayLike, *, norm: float = 55.0, ridge: float = 0.1) -> None:
        if not (norm > 0 and ridge > 0):
            raise ValueError(f"norm and ridge must be positive, not {norm} and {ridge}")
        rows = check_rows(flatten(as_numbers(train, "images")), name="images")
        count, width = rows.shape
        if width > _MOST_VALUES:
            raise ValueError(f"whitening takes at most {_MOST_VALUES} values an image, not {width}")
        self.norm = norm
        mean = np.sum([chunk.sum(axis=0) for chunk in self._normalised(rows)], axis=0) / count
        scatter = np.zeros((width, width))
        for chunk in self._normalised(rows):
            chunk -= mean
            scatter += chunk.T @ chunk
        variances, axes = np.linalg.eigh(scatter / count)
        axes *= (np.maximum(variances, 0) + ridge) ** -0.25
        self.mean: NDArray[np.float32] = mean.astype(np.float32)
        self.matrix: NDArray[np.float32] = (axes @ axes.T).astype(np.float32)

    def __call__(self, images: ArrayLike) -> NDArray[np.float32]:
        """Whitened float32 images, in the shape that they came in."""
        images = as_numbers(images, "images")
        rows = check_rows(flatten(images), len(self.mean), name="images")
        white = np.empty(rows.shape, np.float32)
        for start, chunk in zip(range(0, len(rows), _CHUNK), self._normalised(rows), strict=True):
            white[start : start + _CHUNK] = (chunk - self.mean).astype(np.float32) @ self.matrix
        return white.reshape(images.shape)

    def _normalised(self, rows: HostArray) -> Iterator[NDArray[np.float64]]:
        for start in range(0, len(rows), _CHUNK):
            chunk = rows[start : start + _CHUNK].astype(np.float64)
            chunk -= chunk.mean(axis=1, keepdims=True)
            lengths = np.linalg.norm(chunk, axis=1, keepdims=True)
            yield chunk * (self.norm / np.where(lengths > 1e-8, lengths, np.inf))  # flat stays 0


# ---------------------------------------------------------------------------------------- synthetic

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
