"""Job files and evolving graphs for the pipeline tests."""

import datetime
import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import distfactor
from distfactor.cli.methods import resolve_method
from distfactor.cli.registry import METHODS
from distfactor.pipeline.job_file.job import read_job
from distfactor.pipeline.run_job import run_job
from distfactor.storage.location import Location
from tests.support import generate_planted_edges

VSP_STEP = "[steps.vsp]\nrank = 3\n"


def get_date(day):
    """Return the date that is `day` days after the tests' base date. Day 1 is a leap day."""
    return datetime.date(2024, 2, 28) + datetime.timedelta(day)


@dataclass
class NightlyJob:
    """A job file in `directory` that by default reads one Parquet file for each date.

    The methods identify a date by `day`, its offset for `get_date`.
    """

    directory: Path
    output_url: str

    @property
    def job_file(self):
        return self.directory / "job.toml"

    def write_job_file(self, tables=VSP_STEP, *, input_keys="", output_keys="report = false", root_keys=""):
        """Write the job file from fragments of TOML, and return `self`. `tables` holds the steps and the gates."""
        if "path" not in input_keys:
            input_keys = f"path = 'edges/{{date}}.parquet'\n{input_keys}"
        output_table = f"[output]\npath = '{self.output_url}'\n{output_keys}"
        self.job_file.write_text(f"{root_keys}\n[input]\n{input_keys}\n{output_table}\n{tables}")
        return self

    def write_edges(self, day, edges=None):
        """Write the input file for `day`, by default with generated edges."""
        (self.directory / "edges").mkdir(exist_ok=True)
        if edges is None:
            edges = generate_planted_edges(seed=day + 100)
        edges.to_parquet(self._get_edges_path(day), index=False)

    def read_job(self, day):
        """Read and validate the job file for `day`, and return the `Job`."""
        return read_job(self.job_file, get_date(day), METHODS, resolve_method)

    def run_day(self, day, edges=None, **options):
        """Run the job for `day` on `edges`, or else on that day's existing or generated input."""
        if edges is not None or not self._get_edges_path(day).exists():
            self.write_edges(day, edges)
        return run_job(self.read_job(day), **options)

    def list_output_names(self, subdirectory="runs"):
        """Return the names of the non-hidden entries in `subdirectory` of the output directory."""
        children = (Location.from_url(self.output_url) / subdirectory).list_children()
        return [child.name for child in children if not child.name.startswith(".")]

    def load_latest_run(self):
        """Load the latest run, and verify all its files."""
        return verify_run(distfactor.load(self.output_url))

    def read_output_files(self):
        """Return the content of every file in the output, by path."""
        root = Location.from_url(self.output_url)
        return {path: root.fs.cat_file(path) for path in root.fs.find(root.path)}

    def _get_edges_path(self, day):
        return self.directory / f"edges/{get_date(day)}.parquet"


def verify_run(run):
    """Assert that every file of `run` matches its checksum and that every table is readable, and return `run`."""
    for path, record in run.manifest["checksums"].items():
        assert hashlib.sha256(run.folder.fs.cat_file((run.folder / path).path)).hexdigest() == record["sha256"]
    for step in run:
        assert f"{step}/summary.json" in run.manifest["checksums"]
        assert all(len(table.read_rows(0, len(table))) == len(table) for table in run[step].tables.values())
    return run


def read_nodes(result, table_name="nodes"):
    """Return table `table_name` of `result` as a DataFrame, indexed and sorted by node id."""
    table = result.tables[table_name]
    return table.read_rows(0, len(table)).to_pandas().set_index("node").sort_index()


def sample_block_edges(rng, blocks, edge_count, intra_block_probability=0.9, source_nodes=None):
    """Sample about `edge_count` edges of a block model, where the Series `blocks` maps each node to its block.

    Each edge has one endpoint in `source_nodes`, which defaults to all nodes. Self-loops are dropped.
    """
    sources = rng.choice(blocks.index if source_nodes is None else source_nodes, edge_count)
    targets = rng.choice(blocks.index, edge_count)
    is_intra_block = rng.random(edge_count) < intra_block_probability
    for block, members in blocks.groupby(blocks).groups.items():
        is_resampled = is_intra_block & (blocks[sources].to_numpy() == block)
        targets[is_resampled] = rng.choice(members, is_resampled.sum())
    return pd.DataFrame({"src": sources, "dst": targets})[sources != targets]


def build_blocks(*sizes):
    """Return a Series that maps the nodes 0, 1, … to consecutive blocks of the given `sizes`."""
    return pd.Series(np.repeat(np.arange(len(sizes)), sizes), np.arange(sum(sizes)))
