"""Run every comparative benchmark, and print the results as one table.

    python benchmarks/compare.py [NAME...] [--runs 3]

It exits with an error if the outputs of any pair differ. `make peers` installs Qlib and neuralforecast.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import harness

BENCHMARKS = ("features", "minute_study", "embedding_export", "head_training", "mrpt_training", "patchtst", "scores")
RATIO_COLUMN = 4


def run_benchmark(name: str) -> tuple[list[list[str]], bool]:
    """Run the benchmark script `name`, and return the cells of each table row that it prints and whether it failed."""
    process = subprocess.run(
        [sys.executable, Path(__file__).with_name(f"{name}.py")], stdout=subprocess.PIPE, text=True
    )
    lines = process.stdout.splitlines()
    sys.stderr.writelines(f"{line}\n" for line in lines if not line.startswith("| "))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]
    return rows, bool(process.returncode)


def select_median_run(runs: tuple[list[str], ...]) -> list[str]:
    """Return the row of `runs` with the (lower) median ratio, annotated with the range of all ratios."""
    if len(runs) == 1 or runs[0][RATIO_COLUMN].startswith("not measured"):
        return runs[0]
    ordered = sorted(runs, key=lambda cells: float(cells[RATIO_COLUMN].removesuffix("x")))
    cells = ordered[(len(runs) - 1) // 2].copy()
    cells[RATIO_COLUMN] += f" ({ordered[0][RATIO_COLUMN]} to {ordered[-1][RATIO_COLUMN]})"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"among {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--runs", type=int, default=1, choices=range(1, 10), metavar="1..9", help="runs per benchmark")
    options = parser.parse_args()
    failed = []
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"{min(unknown)} is not among {', '.join(BENCHMARKS)}")
    print(harness.TABLE_HEADER, flush=True)
    for name in options.names or BENCHMARKS:
        tables, failures = zip(*(run_benchmark(name) for _ in range(options.runs)), strict=True)
        for runs in zip(*tables, strict=False):
            print("|", " | ".join(select_median_run(runs)), "|", flush=True)
        if any(failures):
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
