"""A job on a sliding 30-day window: an ordinary night, beside a cold run for the same date without the edge cache."""

import datetime

import numpy as np

import distfactor
from tests.benchmarks.harness import TREE_MODEL, generate_cached_edges, measure_command, open_scratch_directory
from tests.support import COMMAND

FIRST_DATE = datetime.date(2024, 1, 31)
SECOND_DATE = FIRST_DATE + datetime.timedelta(1)
WINDOW_DAYS = 30
WHOLE_STEPS = "[steps.vsp]\nrank = 16\n[steps.hvsp]"
MINIMAL_STEPS = "[steps.svd]\nrank = 1\ntol = 0.5"  # a job requires a step
CASES = {"whole": (10**8, WHOLE_STEPS), "tenth": (10**7, WHOLE_STEPS), "load": (10**8, MINIMAL_STEPS)}


def write_jobs(directory, edge_count, steps):
    """Write the day partitions of a window of `edge_count` edges and of the next day, and a job file for each mode."""
    day_count = WINDOW_DAYS + 1
    options = {"nodes": edge_count // 10, "edges": edge_count * day_count // WINDOW_DAYS, "files": day_count}
    edge_directory = generate_cached_edges(f"window-{edge_count}", **options, **TREE_MODEL)
    for day_index, file in enumerate(sorted(edge_directory.glob("part-*"))):
        partition = directory / f"edges/day={FIRST_DATE + datetime.timedelta(day_index - WINDOW_DAYS)}"
        partition.mkdir(parents=True)
        (partition / file.name).hardlink_to(file)
    for mode, cache in [("ordinary", "true"), ("cold", "false")]:
        (directory / f"{mode}.toml").write_text(
            f"[input]\npath = 'edges/day={{date-{WINDOW_DAYS}..date-1}}'\n"
            f"[output]\npath = '{mode}'\nreport = false\ncache = {cache}\n{steps}\n"
        )


def measure_night(directory, mode, date):
    """Run the job of `mode` for `date` in a new process, print its times, and return the run."""
    measurement = measure_command([*COMMAND, "run", directory / f"{mode}.toml", "--date", date])
    run = distfactor.load(directory / mode)
    manifest = run.manifest
    read_bytes = manifest["cache"]["bytes_read"] if manifest["cache"] else manifest["input"]["bytes"]
    step_seconds = {name: step["seconds"] for name, step in manifest["steps"].items()}
    print(
        f"{mode}, {date}: {measurement.seconds:.1f} s, peak {measurement.peak_bytes / 1e9:.2f} GB, "
        f"loading {manifest['timings']['read']:.1f} s, "
        f"{read_bytes / manifest['input']['bytes']:.1%} of the input read, steps {step_seconds}",
        flush=True,
    )
    return run


def compare_second_nights(directory):
    """Run `SECOND_DATE` in both modes, and print how their graphs and singular values differ."""
    runs = [measure_night(directory, mode, SECOND_DATE) for mode in ("ordinary", "cold")]
    ordinary_values, cold_values = (np.sort(run[run.steps[0]].singular_values) for run in runs)
    print(
        f"same graph: {runs[0].manifest['graph'] == runs[1].manifest['graph']}; "
        f"singular values differ by {np.abs(ordinary_values / cold_values - 1).max():.0e}"
    )


def main(arguments):
    """Run the `CASES` named in `arguments`, by default "whole"."""
    for name in arguments or ["whole"]:
        with open_scratch_directory() as directory:
            write_jobs(directory, *CASES[name])
            measure_night(directory, "ordinary", FIRST_DATE)
            compare_second_nights(directory)
