"""Reading a file that may be gzipped, and fetching one into the user's cache."""

import gzip
import importlib
import zlib
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

FilePath: TypeAlias = str | PathLike[str]
MOST_UNPACKED = 256 * 2**20  # bytes; a small file can unpack to any size


def read_bytes(path: Path) -> bytes:
    """The content of a file, unpacked if its name ends in .gz."""
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    try:
        with gzip.open(path) as file:
            content = file.read(MOST_UNPACKED + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated, damaged or not gzipped ({error})") from None
    if len(content) > MOST_UNPACKED:
        raise ValueError(
            f"{path} unpacks to over {MOST_UNPACKED >> 20} MiB: if that is right, unpack it first"
        )
    return content


def require(module: str, purpose: str) -> Any:
    """Import an optional library, or say what it is needed for."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from error


def download(url: str, md5: str, collection: str) -> Path:
    """The cached copy of `url`, fetched first if it is missing or has another checksum."""
    pooch = require("pooch", f"no folder was given, and downloading {collection}")
    cache = pooch.os_cache("minigrad") / collection
    try:
        return Path(pooch.retrieve(url, f"md5:{md5}", fname=url.rpartition("/")[2], path=cache))
    except (OSError, ValueError) as error:  # no connection, or the wrong checksum
        raise OSError(
            f"could not download {url} ({error}): try again, or name a folder that holds the files"
        ) from error
