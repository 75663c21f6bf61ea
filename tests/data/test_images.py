import functools
import gzip
import hashlib
import http.server
import struct
import sys
import tarfile
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrad import data
from minigrad.data import images

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 3072), np.uint8)
IMAGES = struct.pack(">4I", 2051, 3, 28, 28) + PIXELS[:, :784].tobytes()
LABELS = struct.pack(">2I", 2049, 3) + bytes([7, 0, 9])


@pytest.fixture(autouse=True)
def no_real_addresses(monkeypatch):
    monkeypatch.setattr(images, "ADDRESSES", {})


def write_idx(folder, pictures=IMAGES, labels=LABELS, dash="-", suffix="", prefix="train"):
    pack = gzip.compress if suffix else bytes
    (folder / f"{prefix}-images{dash}idx3-ubyte{suffix}").write_bytes(pack(pictures))
    (folder / f"{prefix}-labels{dash}idx1-ubyte{suffix}").write_bytes(pack(labels))


def write_cifar(folder, **labels):
    folder.mkdir(exist_ok=True)
    for name, label in labels.items():
        (folder / f"{name}.bin").write_bytes(b"".join(bytes([label, *row]) for row in PIXELS))


def assert_is_the_sample(pictures, labels):
    assert (pictures.dtype, labels.dtype) == (np.float32, np.int64)
    np.testing.assert_allclose(pictures, PIXELS[:, :784] / 255, rtol=1e-6)
    assert labels.tolist() == [7, 0, 9]


def test_digits_are_those_of_scikit_learn():
    reference = pytest.importorskip("sklearn.datasets").load_digits()
    pictures, labels = data.digits()
    assert (pictures.shape, pictures.dtype, labels.dtype) == ((1797, 64), np.float32, np.int64)
    np.testing.assert_array_equal(pictures * 16, reference.data)
    np.testing.assert_array_equal(labels, reference.target)


@pytest.mark.parametrize("dash", "-.")
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_are_found_under_every_usual_name(tmp_path, dash, suffix):
    write_idx(tmp_path, dash=dash, suffix=suffix, prefix="t10k")
    assert_is_the_sample(*data.mnist("test", tmp_path))
    assert_is_the_sample(*data.fashion_mnist("test", str(tmp_path)))
    with pytest.raises(FileNotFoundError, match="none of these files: train-images"):
        data.mnist("train", tmp_path)


@pytest.mark.parametrize(
    ("pictures", "labels", "message"),
    [
        (IMAGES[:-1], LABELS, "truncated"),
        (IMAGES[:9], LABELS, "truncated"),
        (LABELS, LABELS, "not an IDX file of images"),
        (b"<html>Not found", LABELS, "<html>"),
        (struct.pack(">4I", 2051, 2**32 - 1, 28, 28), LABELS, "header promises"),
        (struct.pack(">4I", 2051, 0, 28, 28), LABELS, "empty"),
        (struct.pack(">4I", 2051, 1, 1, 1) + b"0", LABELS, r"shape \(1, 1\)"),
        (IMAGES, struct.pack(">2I", 2049, 1) + b"\0", "3 images, but .* 1 labels"),
        (IMAGES, LABELS[:-1] + b"\x1a", "label 26"),
    ],
    ids=range(9),
)
def test_faulty_idx_files_are_named(tmp_path, pictures, labels, message):
    write_idx(tmp_path, pictures, labels)
    with pytest.raises(ValueError, match=message):
        data.mnist(folder=tmp_path)


@given(cut=st.integers(0, 2000))
def test_a_cut_gzip_file_is_always_refused(tmp_path, cut):
    write_idx(tmp_path, suffix=".gz")
    path = tmp_path / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(ValueError, match=path.name):
        data.mnist(folder=tmp_path)


@given(position=st.integers(0, 15), flip=st.integers(1, 255))
def test_any_damage_to_an_idx_header_is_refused(tmp_path, position, flip):
    damaged = bytearray(IMAGES)
    damaged[position] ^= flip
    write_idx(tmp_path, damaged)
    with pytest.raises(ValueError, match="train-images"):
        data.mnist(folder=tmp_path)


def test_a_wrong_split_or_folder_is_named(tmp_path):
    with pytest.raises(ValueError, match="'valid'"):
        data.mnist("valid", tmp_path)
    with pytest.raises(FileNotFoundError, match="typo is not a folder"):
        data.cifar10("train", tmp_path / "typo")


@pytest.mark.parametrize("inside", ["", "cifar-10-batches-bin"])
def test_cifar_reads_the_batches_that_are_there_in_order(tmp_path, inside):
    write_cifar(tmp_path / inside, data_batch_4=4, data_batch_1=1, test_batch=9)
    pictures, labels = data.cifar10("train", tmp_path)
    assert (pictures.shape, pictures.dtype) == ((6, 3, 32, 32), np.float32)
    assert labels.tolist() == [1, 1, 1, 4, 4, 4]
    assert pictures[1, 2, 5, 7] == pytest.approx(PIXELS[1, 2 * 1024 + 5 * 32 + 7] / 255)
    assert data.cifar10("test", tmp_path)[1].tolist() == [9, 9, 9]


@pytest.mark.parametrize("size", [0, 3072])
def test_a_cut_cifar_batch_is_refused(tmp_path, size):
    (tmp_path / "test_batch.bin").write_bytes(bytes(size))
    with pytest.raises(ValueError, match="truncated"):
        data.cifar10("test", tmp_path)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A loopback server with small MNIST and CIFAR files, and an empty cache."""
    pooch = pytest.importorskip("pooch")
    root = tmp_path / "site"
    write_cifar(tmp_path / "batches", data_batch_2=2, data_batch_1=1, test_batch=9)
    root.mkdir()
    write_idx(root, suffix=".gz")
    with tarfile.open(root / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "batches", "cifar-10-batches-bin")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        for collection in ("mnist", "cifar-10"):
            images.ADDRESSES[collection] = f"http://127.0.0.1:{server.server_port}/"
            for file in root.iterdir():
                md5 = hashlib.md5(file.read_bytes()).hexdigest()
                monkeypatch.setitem(images.MD5, (collection, file.name), md5)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield root
        server.shutdown()


def test_downloads_are_cached_and_a_damaged_copy_is_fetched_again(site):
    assert_is_the_sample(*data.mnist())
    (site / "train-images-idx3-ubyte.gz").unlink()
    (site.parent / "cache/mnist/train-labels-idx1-ubyte.gz").write_bytes(b"damaged")
    assert_is_the_sample(*data.mnist())


def test_cifar_is_read_from_the_downloaded_archive(site):
    assert data.cifar10("train")[1].tolist() == [1, 1, 1, 2, 2, 2]
    assert data.cifar10("test")[1].tolist() == [9, 9, 9]


def test_a_failed_download_leaves_nothing_in_the_cache(site):
    (site / "train-images-idx3-ubyte.gz").write_bytes(b"something else")
    with pytest.raises(OSError, match="MD5 hash"):
        data.mnist()
    with pytest.raises(OSError, match=r"404.*name a folder"):
        data.mnist("test")
    assert list((site.parent / "cache/mnist").iterdir()) == []


def test_without_pooch_the_error_says_what_to_install(monkeypatch):
    images.ADDRESSES["mnist"] = "unused/"
    monkeypatch.setitem(sys.modules, "pooch", None)
    with pytest.raises(ImportError, match="pip install pooch"):
        data.mnist()
