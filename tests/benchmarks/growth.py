"""The growth of time and memory from 2 M to 200 M edges, and the overhead of methods over their sparse products."""

import json

import numpy as np

import distfactor
from distfactor.engine import Tall, fold_tiles
from distfactor.kernels import spmm
from distfactor.linalg.eigen.block_lanczos import choose_block_width
from tests.benchmarks.harness import (
    build_cached_store,
    copy_without_cache,
    measure_call,
    measure_command,
    open_scratch_directory,
    read_node_ids,
    write_job_file,
)
from tests.benchmarks.inputs import INPUTS
from tests.support import COMMAND

INPUT_NAMES = ("2 M", "20 M", "200 M")
# For each feature: the template of a command, or a Python expression that is timed in a new process.
FEATURES = {
    "load": "distfactor.read_graph(edges)",
    "svd, rank 16": "svd --rank 16 --degree-normalize",
    "vsp, rank 16": "vsp --rank 16",
    "rank choice": "distfactor.choose_rank(store)",
    "hvsp, auto": "hvsp",
    "hitting times": "hitting-times --seeds {seeds}",
    "local, exact affinity": "local --seeds {seeds} --top 1000 --solver exact",
    "sparse PCA": "distfactor.sparse_pca(store, rank=4, nonzeros=50)",
    "EUSPCA": "distfactor.euspca(store, 4, nonzero_share=50 / node_count)",
    "report": "distfactor.report(result, result + '.html')",
    "nightly run, with its report": "run {job}",
}
_TIMING_PROGRAM = """import json, sys, time, distfactor
edges, store, result = sys.argv[1:]
node_count = distfactor.read_graph(store).shape[0]
{function}  # imported before the timer starts
start_time = time.perf_counter()
passes = getattr({expression}, "summary", dict()).get("passes")
print(json.dumps(dict(timings=dict(all=time.perf_counter() - start_time), passes=passes)))"""


def measure_feature(feature, input_name):
    """Return the edge count, run time, passes and peak memory of `feature` on `input_name`.

    `INPUT_NAMES[0]` runs twice, since compile time would understate growth.
    """
    repeat_count = 2 if input_name == INPUT_NAMES[0] else 1
    return min((_run_feature(feature, input_name) for _ in range(repeat_count)), key=lambda record: record["seconds"])


def _run_feature(feature, input_name):
    """Run `feature` in a new process, to isolate its peak memory. The time excludes interpreter startup."""
    edges = INPUTS[input_name].get_path()
    store = build_cached_store(edges)
    graph = distfactor.read_graph(store)
    template = FEATURES[feature]
    with open_scratch_directory() as scratch:
        output_directory = scratch / "out"
        if template.startswith("distfactor."):
            program = _TIMING_PROGRAM.format(function=template.partition("(")[0], expression=template)
            if feature == "report":
                measure_command([*COMMAND, "vsp", store, "--rank", 16, "-o", output_directory])
            run = measure_command([COMMAND[0], "-c", program, edges, store, output_directory])
            summary = json.loads(run.value.splitlines()[-1])
        elif template == "run {job}":
            run = measure_command([*COMMAND, "run", write_job_file(scratch, edges, "[steps.vsp]\nrank = 16")])
            summary = distfactor.load(output_directory).manifest
        else:
            seeds = ",".join(map(str, read_node_ids(graph, range(5))))
            command, *options = template.format(seeds=seeds).split()
            run = measure_command([*COMMAND, command, store, *options, "-o", output_directory])
            summary = distfactor.load(output_directory).summary
    seconds = sum(summary["timings"].values())
    return {
        "edge_count": graph.edges,
        "seconds": seconds,
        "passes": summary.get("passes"),
        "peak_bytes": run.peak_bytes,
    }


def measure_product_seconds(graph, column_count):
    """Return the seconds of one isolated float32 product of `graph` with `column_count` packed columns."""
    with graph.session("products", 64 * column_count) as session:
        packed = Tall.random(session, graph.rows.axis, column_count, 0, np.float32).map(spmm.pack_block, None)

        def run_product():
            fold_tiles(
                graph.rows.tiles, spmm.accumulate_product, [packed], width=column_count, dtype=np.float32
            ).reduce(len)

        return measure_call(run_product, 6).seconds


def measure_overheads(input_name="20 M"):
    """Return, for each method on `input_name`: its seconds, its passes, and the seconds of that many products.

    Hvsp is omitted, because its passes are over subgraphs.
    """
    edges = INPUTS[input_name].get_path()
    graph = distfactor.read_graph(build_cached_store(edges))
    seeds = read_node_ids(graph, range(5))
    block_width = choose_block_width(16)
    methods = {
        "svd, rank 16": (lambda: distfactor.svd(graph, 16, degree_normalize=True), block_width),
        "vsp, rank 16, from Parquet": (lambda: distfactor.vsp(edges, 16), block_width),
        "hitting times": (lambda: distfactor.hitting_times(copy_without_cache(graph), seeds), 1),
    }
    overheads = {}
    for name, (function, width) in methods.items():
        run = measure_call(function, 2)
        overheads[name] = (run.seconds, run.value.passes, run.value.passes * measure_product_seconds(graph, width))
    return overheads
