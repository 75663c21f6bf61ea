"""Set each model's defaults beside a plain baseline: python benchmarks/defaults.py [family ...]

Prints the table of docs/defaults.md. The jobs are in jobs/, and need scikit-learn and
pandas. Those on real tables run if --tables names the folder with penguins.csv, co2.csv and
seattle-weather.csv.
"""

import argparse
import importlib
import pkgutil
from pathlib import Path

import jobs
import numpy as np

COLUMNS = ["Model: data", "Measure", "Ours", "Baseline"]


def row(job, seeds):
    ours, theirs = np.array([job.run(seed) for seed in range(seeds)], float).T
    measure = f"{job.measure} {'↑' if job.higher_is_better else '↓'}"
    return [f"{job.model}: {job.data}", measure, summary(ours), f"{job.baseline} {summary(theirs)}"]


def summary(scores):
    mean = f"{scores.mean():.2f}".replace("-", "−")
    return f"{mean}±{scores.std():.2f}" if scores.std() >= 0.005 else mean


def main():
    families = [module.name for module in pkgutil.iter_modules(jobs.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", nargs="*", help=f"of {', '.join(families)} (default: all)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="the jobs with this text in their model or data")
    parser.add_argument("--tables", type=Path, metavar="DIR", help="the folder of real tables")
    args = parser.parse_args()
    if not set(args.family) <= set(families) or args.seeds < 1:
        parser.error(f"the families are {', '.join(families)}, and --seeds must be at least 1")

    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for family in args.family or families:
        module = importlib.import_module(f"jobs.{family}")
        on_tables = args.tables and hasattr(module, "table_jobs")
        for job in module.JOBS + (module.table_jobs(args.tables) if on_tables else []):
            if args.only.lower() in f"{job.model} {job.data}".lower():
                print("|", " | ".join(row(job, args.seeds)), "|", flush=True)


if __name__ == "__main__":
    main()
