"""A lock that keeps two runs from writing one checkpoint.

A checkpoint is replaced at each write, so the lock is on an empty hidden file beside it. The
operating system releases it when the process ends, however it ends. A killed run leaves the file,
and the next run takes it over and removes it.
"""

import errno
import os
import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# The system's lock belongs to a whole process, so runs within one are told apart here. The process
# id is in the key because a forked worker inherits this dict, but not the locks.
_holders: dict[tuple[int, Path], object] = {}


@contextmanager
def sole_writer(path: str | os.PathLike[str]) -> Iterator[None]:
    """Hold the lock for `path`, or raise BlockingIOError at once if another run holds it."""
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
