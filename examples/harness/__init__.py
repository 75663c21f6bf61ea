"""What stands around an example: its flags, its data, its output folder and its report."""

from harness.datasets import Images, load_images
from harness.flags import Flags, fill_in, flags, non_negative, positive, refuse
from harness.folder import Folder
from harness.launching import launch
from harness.report import Metrics

__all__ = [
    "Flags",
    "Folder",
    "Images",
    "Metrics",
    "fill_in",
    "flags",
    "launch",
    "load_images",
    "non_negative",
    "positive",
    "refuse",
]
