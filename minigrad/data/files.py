"""Reading a file that may be gzipped, and fetching one into the user's cache."""

import gzip
import importlib
import zlib
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

FilePath: TypeAlias = str | PathLike[str]


def read_bytes(path: Path) -> bytes:
    """The content of a file, decompressed if its name ends in .gz."""
    content = path.read_bytes()
    try:
        return gzip.decompress(content) if path.suffix.lower() == ".gz" else content
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated, damaged or not gzipped ({error})") from None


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
