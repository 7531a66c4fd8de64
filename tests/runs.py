"""Run an example as a user does, and read what it logged."""

import csv
import runpy
import sys


def as_main(script, *args):
    sys.argv[:] = [str(script), *map(str, args)]
    sys.path.insert(0, str(script.parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        return stop.code


def logged(folder):
    files = sorted(folder.glob("**/metrics.csv"))
    rows = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    return {int(row["step"]): float(row["train_loss"]) for row in rows}


QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
