"""A run's result, on the screen and in metrics.json."""

import json
import time
from collections.abc import Mapping

from harness.folder import Folder
from minigrad.arrays import devices

Metrics = Mapping[str, object]  # numbers on any device, or text


def report(metrics: Metrics, out: Folder) -> None:
    values = {name: devices.asarray(value, "cpu").item() for name, value in metrics.items()}
    out.path("metrics.json").write_text(json.dumps(values, indent=2) + "\n")
    width = max(map(len, values))
    lines = [
        f"{k:<{width}}  {v:{'.5g' if isinstance(v, float) else ''}}" for k, v in values.items()
    ]
    print(out.summary or "\n".join(lines))
    print(f"Wrote {out.root} ({time.process_time():.0f} s of CPU time)")
