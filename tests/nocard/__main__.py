"""Run a script on the real CuPy with no card, and count what it asks of the device."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from tests import nocard

parser = argparse.ArgumentParser(prog="python -m tests.nocard", description=__doc__)
parser.add_argument("--nvrtc", action="store_true", help="also compile each kernel for a real GPU")
parser.add_argument("script", type=Path)
parser.add_argument("arguments", nargs=argparse.REMAINDER)
args = parser.parse_args()


def give_up(error):
    """CuPy 14.0 ignores an error in compiling a reduction, and leaves its result unwritten."""
    sys.__unraisablehook__(error)
    os._exit(1)


sys.unraisablehook = give_up
nocard.start(args.nvrtc)
sys.argv = [str(args.script), *args.arguments]
sys.path[0] = str(args.script.resolve().parent)
runpy.run_path(str(args.script), run_name="__main__")
print(f"CuPy {sys.modules['cupy'].__version__} with no card: {nocard.counts}", file=sys.stderr)
