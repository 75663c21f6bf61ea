"""The line of the user's code that is running, for error messages."""

import sys

_LIBRARIES = ("minigrad.", "numpy.", "contextlib")


def users_line() -> str:
    """The innermost call that is not inside minigrad or NumPy, as a traceback would show it."""
    import linecache

    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame = frame.f_back
    file, number = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, number).strip()
    return f'File "{file}", line {number}, in {frame.f_code.co_name}\n    {source}'
