"""Generates the edges of `sample://NAME` inputs, so that a job file can run before real data is configured."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

from ...graph.generators.block_model import generate
from ...storage.fingerprint import compute_fingerprint

SAMPLE_SCHEME = "sample://"
_NODE_COUNT = 4000
_EDGE_COUNT = 90_000
_BLOCK_COUNT = 8


def generate_sample_edges(names: list[str]) -> pa.Table:
    """Generate a block-model graph that has an equal number of edges for each of `names`.

    Each name seeds its edges, and the nodes and blocks are fixed, so that a date range acts as a sliding window.
    """
    edges_per_name = math.ceil(_EDGE_COUNT / len(names))
    tables = []
    with TemporaryDirectory(prefix="distfactor-sample-") as scratch_directory:
        for name in names:
            generate(
                scratch_directory,
                nodes=_NODE_COUNT,
                edges=edges_per_name,
                blocks=_BLOCK_COUNT,
                model="tree",
                ratio=0.2,
                random_state=int(compute_fingerprint(name)[:8], 16),
            )
            tables += [pq.ParquetFile(file).read() for file in sorted(Path(scratch_directory).glob("part-*"))]
    return pa.concat_tables(tables)
