"""`save` and `load`, and the lock that keeps two runs from writing one checkpoint.

A file is an `.npz` archive: the arrays, and a JSON header that says how they fit together.
`encoding.py` describes the header.
"""

import errno
import functools
import io
import json
import math
import os
import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from minigrad.arrays import HostArray, devices
from minigrad.saving import format_1
from minigrad.saving.encoding import Decoder, Encoder

# ------------------------------------------------------------------------------------------ storage

FORMAT = 2
PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is completely on the disk.

    It keeps the mode of the file that it replaces, and a symbolic link keeps pointing at it.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))
    partial = target.with_name(f".{target.name:.40}.{os.urandom(4).hex()}.partial")
    try:
        if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
            with target.open("wb") as file:
                yield file
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        mode = target.stat().st_mode & 0o777 if target.exists() else None
        try:
            with open(partial, "xb", opener=functools.partial(os.open, mode=mode or 0o666)) as file:
                if mode is not None:
                    partial.chmod(mode)  # the umask may have taken some of it away
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        reason = f"could not write {path} ({error.strerror}); an earlier file there is unchanged"
        raise OSError(error.errno, reason) from error


def save(value: object, path: PathLike | IO[bytes]) -> None:
    """Write a model, layer, optimiser, tensor or plain data, whole, to a path or a binary stream.

    Objects saved in one call stay connected: `{"net": net, "optimizer": optimizer}` loads as an
    optimiser of the loaded net. What a file cannot hold is refused by name before any writing. A
    failed or killed save leaves an earlier file as it was.

    A file holds numbers, text, bytes, None, paths, ranges, slices, dtypes and NumPy's default
    generator; arrays, and tensors with their `.grad`; the standard containers; `Saveable` objects,
    dataclasses, named tuples, enums and `SimpleNamespace`. By name it holds NumPy's ufuncs,
    minigrad's functions, and top-level functions from the module of a `Saveable` class that comes
    earlier in the file. A computed tensor or a view loads as a plain tensor, with no graph.

    A killed save can leave a hidden `.<name>.<random>.partial` file, which is safe to delete.
    """
    _check_place(path, "write")
    import zipfile

    encoder = Encoder()
    encoded = encoder.encode(value, type(value).__name__)
    arrays = encoder.members()
    header = json.dumps({"format": FORMAT, "value": encoded})
    try:
        Decoder(arrays, "cpu").decode(json.loads(header)["value"])
    except Exception as error:
        raise TypeError(f"cannot save what would not load again: {error}") from error
    arrays["minigrad"] = np.frombuffer(header.encode(), np.uint8)
    opened = replacing(path) if isinstance(path, str | os.PathLike) else nullcontext(path)
    with opened as file, zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _check_place(path: object, method: str) -> None:
    is_stream = hasattr(path, method) and not isinstance(path, io.TextIOBase)
    if not (is_stream or isinstance(path, str | os.PathLike)):
        raise TypeError(f"path must be a path or a binary stream, not a {type(path).__name__}")


def load(path: PathLike | IO[bytes], device: str | None = None) -> Any:
    """Read what `save` wrote. Tensors go to `device`, or to the default device.

    No function that the file names is called, and no property's setter. Of your own code, only a
    class's `__setstate__` runs, a key's `__hash__`, and in a file of format 1 the constructor.
    """
    devices.array_module(device)
    if isinstance(path, str | os.PathLike):
        with Path(path).expanduser().open("rb") as file:
            return load(file, device)
    _check_place(path, "read")
    try:
        arrays = _read_arrays(path if path.seekable() else io.BytesIO(path.read()))
        header = json.loads(arrays.pop("minigrad").tobytes())
        if header["format"] == 1:
            return format_1.read(header["value"], arrays, device)
        if header["format"] != FORMAT:
            raise ValueError(
                f"it has format {header['format']}, and this version of minigrad reads up to "
                f"{FORMAT}: upgrade minigrad"
            )
        return Decoder(arrays, device).decode(header["value"])
    except Exception as error:
        known = isinstance(error, ValueError | MemoryError)
        reason = error if known else f"its header is not valid ({type(error).__name__}: {error})"
        raise ValueError(f"cannot load {getattr(path, 'name', 'the stream')}: {reason}") from error


def _read_arrays(file: IO[bytes]) -> dict[str, HostArray]:
    """The arrays of an archive. One that claims to be larger than the file is refused unread."""
    import zipfile

    arrays, left = {}, file.seek(0, os.SEEK_END)
    try:
        with zipfile.ZipFile(file) as archive:
            if "minigrad.npy" not in archive.namelist():
                raise ValueError("it is an archive that minigrad did not write")
            for name in archive.namelist():
                with archive.open(name) as member:
                    np.lib.format.read_magic(member)
                    shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                    left -= math.prod(shape) * max(dtype.itemsize, 1)
                    if left < 0 or min(shape, default=0) < 0:
                        raise ValueError(f"{name} claims shape {shape}, more than the file holds")
                    member.seek(0)
                    arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member)
                    if member.read(1):  # the checksum is compared only at a member's end
                        raise ValueError(f"{name} is longer than its array")
    except Exception as error:  # zipfile and NumPy have a dozen kinds of error for damage
        raise ValueError(f"it is truncated, damaged or not a minigrad file ({error})") from None
    return arrays


# -------------------------------------------------------------------------------------------- locks

# The system's lock belongs to a whole process, so runs within one are told apart here. The process
# id is in the key because a forked worker inherits this dict, but not the locks.
_holders: dict[tuple[int, Path], object] = {}


@contextmanager
def sole_writer(path: str | os.PathLike[str]) -> Iterator[None]:
    """Hold the lock for `path`, or raise BlockingIOError at once if another run holds it.

    A checkpoint is replaced at each write, so the lock is on an empty hidden file beside it. The
    operating system releases it when the process ends, however it ends. A killed run leaves that
    file, and the next run takes it over and removes it.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))
    lock = target.with_name(f".{target.name:.40}.{zlib.crc32(os.fsencode(target.name)):08x}.lock")
    key, token = (os.getpid(), lock), object()
    busy = f"another run is writing the checkpoint {path}: wait for it, or choose another path"
    if _holders.setdefault(key, token) is not token:
        raise BlockingIOError(busy)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if (descriptor := _acquire(lock)) is None:
            raise BlockingIOError(busy)
        try:
            yield
        finally:
            _release(lock, descriptor)
    finally:
        del _holders[key]


def _acquire(lock: Path) -> int | None:
    """An open descriptor of the locked file, or None if another process has locked it."""
    while True:
        with ExitStack() as unless_locked:
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
            unless_locked.callback(os.close, descriptor)
            if not _try_lock(descriptor):
                return None
            with suppress(FileNotFoundError):  # the last holder may have just removed this file
                if os.path.samestat(os.fstat(descriptor), lock.stat()):
                    unless_locked.pop_all()
                    return descriptor


def _try_lock(descriptor: int) -> bool:
    """Lock an open file without waiting. False means that another process holds the lock."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        message = f"cannot lock the checkpoint ({error.strerror}): start no second run on it"
        warnings.warn(message, RuntimeWarning, stacklevel=2)  # as on some network file systems
    return True


def _release(lock: Path, descriptor: int) -> None:
    if sys.platform == "win32":  # it removes no file that is open, here or in the next holder
        os.close(descriptor)
    with suppress(OSError):
        lock.unlink()
    if sys.platform != "win32":
        os.close(descriptor)
