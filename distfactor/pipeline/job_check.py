"""`distfactor run --check`: the errors of a run that its options, schemas and first rows already show."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import pyarrow as pa

from ..errors import InputError
from ..graph.ingest.build_store import EdgeList, list_inputs
from ..graph.ingest.validation import ColumnSpec, IdTypeError, iter_validated_batches
from ..graph.metadata import Kind
from ..graph.subgraphs import check_filter_options
from ..io.files.file_listing import FileListing
from ..io.files.file_splits import group_splits_by_file
from ..io.lakehouse.file_bounds import is_parquet_split
from ..io.source import TableSource
from ..storage.location import Location
from .job_file.job import JobStep
from .job_plan import JobPlan

_SAMPLE_BYTES = 1 << 24  # the memory for one batch of rows
_FILTER_OPTIONS = ("min_degree", "max_degree", "k_core")
_ALIGNED_METHODS = ("svd", "vsp", "hvsp")


class _EdgeListOpenedError(Exception):
    """Stops `read_graph` once it has opened and validated `edge_list`."""

    def __init__(self, edge_list: EdgeList) -> None:
        self.edge_list = edge_list


def check_job(plan: JobPlan, fresh: bool) -> None:
    """Raise the error that running `plan` would raise, if it can be found without reading the edges."""
    job = plan.job
    work_directories = [Location.from_url(job.cluster.work_directory)] if job.cluster.work_directory else []
    for directory in (job.output.directory, job.output.cache_directory, *work_directories):
        _check_writable(directory)
    # These options apply to the whole graph, which a store would have to be traversed for.
    read_options = plan.input.read_options | dict.fromkeys(_FILTER_OPTIONS) | {"largest_component": False}
    check_filter_options(*map(plan.input.read_options.get, _FILTER_OPTIONS))
    try:
        graph = replace(plan.input, read_options=read_options).read_edges(_stop_reading)
        kind = graph.kind
        id_types = [[axis.ids.schema.field("node").type] for axis in (graph.rows, graph.columns)]
    except _EdgeListOpenedError as stop:
        kind = stop.edge_list.kind
        inputs, id_types = list_inputs(stop.edge_list)
        for table, spec in inputs:
            _check_columns(table, replace(spec, id_types=tuple(candidates[-1] for candidates in id_types)))
        if isinstance(plan.input.edges, FileListing) and is_parquet_split(stop.edge_list.edges.splits[0]):
            footer_checks = replace(plan.input.expected_days, column_windows=[])
            footer_checks.check_row_counts(plan.input.edges, read_options)
    for step in job.steps:
        _check_step_accepts_kind(step, kind)
        if not fresh:
            _check_ids_match_previous_run(plan, step, kind, id_types)


def _stop_reading(edge_list: EdgeList) -> NoReturn:
    raise _EdgeListOpenedError(edge_list)


def _check_writable(directory: Location) -> None:
    """Raise `InputError` if `directory` cannot be created or written, without writing anything."""
    directory.check_writable()
    if directory.is_local:
        ancestor = directory
        while not ancestor.exists():
            ancestor = ancestor.parent
        if not (ancestor.fs.isdir(ancestor.path) and os.access(ancestor.path, os.W_OK)):
            raise InputError(f"Cannot write to {directory}: {ancestor} is not a writable directory.")


def _check_columns(table: TableSource, spec: ColumnSpec) -> None:
    """Check that each Parquet file of `table` has the columns of `spec`, and validate the first batch of two files."""
    for first_split, *_ in (group_splits_by_file(table) or {}).values():
        if is_parquet_split(first_split):
            list(iter_validated_batches(replace(first_split, row_groups=range(0)), spec, False, _SAMPLE_BYTES))
    for split in [*table.splits[:1], *table.splits[1:][-1:]]:
        with suppress(IdTypeError):  # a run would try another type
            next(iter_validated_batches(split, spec, False, _SAMPLE_BYTES), None)


def _check_step_accepts_kind(step: JobStep, kind: Kind) -> None:
    """Raise `InputError` if the method of `step` rejects every graph of `kind`."""
    uses_pagerank = step.method == "local" and step.options.get("score", "").endswith("pagerank")
    if uses_pagerank and kind == "directed" and step.options.get("symmetrize") is False:
        raise InputError(f"The score of step {step.name} requires an undirected graph. Set symmetrize = true.")


def _check_ids_match_previous_run(plan: JobPlan, step: JobStep, kind: Kind, id_types: list[list[pa.DataType]]) -> None:
    """Raise `InputError` if none of a side's `id_types` can be matched with the ids of `step` in the previous run."""
    run = plan.history.find_previous_run(plan.job.date)
    if run is None or step.method not in _ALIGNED_METHODS or run.manifest["graph"]["kind"] != kind:
        return
    if run.manifest["steps"].get(step.name, {}).get("method") == step.method:
        tables = run[step.name].tables
        for name, candidates in zip(("nodes", "targets")[: 1 + (kind == "bipartite")], id_types, strict=False):
            previous_type = tables[name].schema.field("node").type
            if pa.types.is_integer(previous_type) not in map(pa.types.is_integer, candidates):
                raise InputError(
                    f"The node ids are of type {candidates[0]}, but were {previous_type} in run {run.name}, so nodes "
                    "cannot be matched. Check the input. To ignore all earlier runs, pass --fresh."
                )
