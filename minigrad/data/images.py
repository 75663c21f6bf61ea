"""Labelled image sets: the bundled digits, MNIST, Fashion-MNIST and CIFAR-10."""

import math
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from minigrad.data.files import FilePath, download, read_bytes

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
    """Those of the files that `folder` holds: at least one."""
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
