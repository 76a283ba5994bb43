"""Measure the cells in order of priority, and rewrite the tables of docs/benchmarks.md and the README."""

import argparse
import functools
import json
import math
import re
import sys
import time
import traceback
import warnings

from tests.benchmarks import growth, page
from tests.benchmarks.cells.catalog import CELLS, Priority
from tests.benchmarks.harness import get_cache_directory, measure_command
from tests.benchmarks.inputs import INPUTS


def capture_table(*arguments):
    """Run a suite with `arguments` in a new process, and return the Markdown table that it prints."""
    output = measure_command([sys.executable, "-m", __package__, *arguments]).value
    return "\n".join(line for line in output.splitlines() if line.startswith("|"))


def list_measurements(include_large):
    """Return the function of each measurement by name, in order of priority and then of input."""
    cells = [
        cell
        for cell in sorted(CELLS, key=lambda cell: (cell.priority, cell.input_name))
        if cell.input_name not in INPUTS or INPUTS[cell.input_name].is_available
    ]
    functions = {cell.name: cell.run for cell in cells if cell.priority <= Priority.HIGH}
    functions["explorer"] = functools.partial(capture_table, "explorer", "hvsp")
    functions |= {cell.name: cell.run for cell in cells if Priority.HIGH < cell.priority < Priority.LARGE}
    functions["overheads"] = growth.measure_overheads
    if not include_large:
        return functions
    # The inputs of one feature run consecutively, because the load on a shared host drifts.
    for feature in growth.FEATURES:
        for input_name in growth.INPUT_NAMES:
            functions[f"growth/{feature}/{input_name}"] = functools.partial(growth.measure_feature, feature, input_name)
    return functions | {cell.name: cell.run for cell in cells if cell.priority == Priority.LARGE}


def run_measurements(functions, results, save_results, deadline_seconds=math.inf):
    """Add the value of each of `functions` to `results` and call `save_results`. Return the names of those that raised.

    No function starts after `deadline_seconds`.
    """
    start_time = time.monotonic()
    failed_names = []
    for name, measure in functions.items():
        if time.monotonic() - start_time >= deadline_seconds:
            print(f"The deadline has passed before {name!r}. Continue with --resume.")
            break
        try:
            with warnings.catch_warnings(action="ignore"):
                results[name] = measure()
        except Exception:
            traceback.print_exc()
            failed_names.append(name)
        else:
            save_results(results)
        print(f"[{time.monotonic() - start_time:.0f} s] {name}: {results.get(name, 'failed')}", flush=True)
    return failed_names


def parse_arguments(arguments):
    """Return the options in `arguments`."""
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks matrix", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="measure only the names that match; without --resume, only print")
    parser.add_argument(
        "--resume", action="store_true", help="keep the saved results, except those that patterns match"
    )
    parser.add_argument("--deadline", type=float, default=math.inf, help="minutes after which no measurement starts")
    parser.add_argument("--large", action="store_true", help="add the cells with 100 M edges, and growth up to 200 M")
    parser.add_argument("--list", action="store_true", help="print the selected names in order, and measure nothing")
    return parser.parse_intermixed_args(arguments)


def main(arguments):
    """Run the measurements that `arguments` select. The results and both pages are written after each one."""
    options = parse_arguments(arguments)
    results_path = get_cache_directory() / "matrix.json"
    results = json.loads(results_path.read_text()) if options.resume and results_path.exists() else {}
    all_functions = list_measurements(options.large)
    functions = {
        name: function
        for name, function in all_functions.items()
        if (any(re.search(pattern, name) for pattern in options.patterns) if options.patterns else name not in results)
    }
    if options.list:
        print("\n".join(functions))
        return

    def save_results(results):
        if options.resume or not options.patterns:
            results_path.write_text(json.dumps(results))
            page.write_pages(results, len(all_functions.keys() - results.keys()))

    if options.resume:
        save_results(results)
    if failed_names := run_measurements(functions, results, save_results, 60 * options.deadline):
        raise SystemExit(f"These measurements failed: {'; '.join(failed_names)}")
