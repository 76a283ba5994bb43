"""Cells for complete commands and jobs, each in a new process."""

import os
import shutil
import sys
from unittest import mock

import distfactor
from tests.benchmarks import window
from tests.benchmarks.cells.comparison import JOB_FILE, Comparison
from tests.benchmarks.cells.factors import measure_svd
from tests.benchmarks.harness import measure_command, open_scratch_directory, write_job_file
from tests.benchmarks.inputs import INPUTS, load_input_graph
from tests.benchmarks.reference import vsp_script
from tests.support import COMMAND

RANK = 16
WARM_UP_EDGE_COUNT = 60_000


def compare_vsp_command(input_name, interface):
    """Time the `vsp` command, or a job with a report, against the reference script, from Parquet to Parquet."""
    edges = INPUTS[input_name].get_path()
    edge_count = load_input_graph(input_name).edges
    configuration = measure_svd(input_name, RANK)[1].configuration
    with open_scratch_directory() as scratch:
        output_directory = scratch / "out"
        peer_command = [sys.executable, "-m", vsp_script.__name__, edges, RANK, scratch / "peer", configuration]
        if interface == JOB_FILE:
            command = [*COMMAND, "run", write_job_file(scratch, edges, f"[steps.vsp]\nrank = {RANK}")]
            peer_command.append("--report")
        else:
            command = [*COMMAND, "vsp", edges, "--rank", RANK, "-o", output_directory]
        run_pairs = []
        for _ in range(2 if edge_count < 10**7 else 1):
            shutil.rmtree(output_directory, ignore_errors=True)  # a job skips a date that is already published
            run_pairs.append((measure_command(command), measure_command(peer_command)))
    run, peer_run = (min(runs, key=lambda run: run.seconds) for runs in zip(*run_pairs, strict=True))
    memory = f"peak {run.peak_bytes / 1e9:.2f} and {peer_run.peak_bytes / 1e9:.2f} GB"
    return [Comparison(edge_count, run.seconds, peer_run.seconds, "SciPy script", memory)]


def measure_first_command(input_name, interface):
    """Time the `vsp` command with an empty kernel cache, as after installation."""
    with open_scratch_directory() as scratch, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=str(scratch / "kernels")):
        run = measure_command([*COMMAND, "vsp", INPUTS[input_name].get_path(), "--rank", RANK, "-o", scratch / "out"])
    return [Comparison(load_input_graph(input_name).edges, run.seconds)]


def measure_second_nights(edge_count, modes):
    """Run a first night on a window of `edge_count` edges. Return the second's time and manifest by `modes`."""
    with open_scratch_directory() as directory:
        window.write_jobs(directory, edge_count, window.WHOLE_STEPS)

        def measure_night(mode, date):
            run = measure_command([*COMMAND, "run", directory / f"{mode}.toml", "--date", date])
            return run.seconds, distfactor.load(directory / mode).manifest

        measure_night("ordinary", window.FIRST_DATE)
        return [measure_night(mode, window.SECOND_DATE) for mode in modes]


def compare_incremental_night(input_name, interface, edge_count):
    """Time an ordinary night on a window of `edge_count` edges, and its loading, against a run from scratch."""
    measure_second_nights(WARM_UP_EDGE_COUNT, ["ordinary"])  # compiles the kernels that only a second night uses
    (seconds, manifest), (cold_seconds, cold_manifest) = measure_second_nights(edge_count, ["ordinary", "cold"])
    assert manifest["graph"] == cold_manifest["graph"]
    read_fraction = manifest["cache"]["bytes_read"] / manifest["input"]["bytes"]
    accuracy = (
        f"same graph; loading takes {manifest['timings']['read']:.3g} and {cold_manifest['timings']['read']:.3g} s, "
        f"and reads {read_fraction:.1%} of the input"
    )
    return [Comparison(edge_count, seconds, cold_seconds, "distfactor from scratch", accuracy, is_equivalent=False)]
