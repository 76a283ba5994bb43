"""The history of a step's communities over the runs of a job."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..hierarchy.result import HVSPResult
from ..results.indexes.block_table import BlockTable, open_block_table
from ..results.indexes.store import IndexStore
from ..results.published_run import CHANGES_FILENAME, Run
from ..storage.arrow import read_parquet_rows
from ..tables.partitioned_table import PartitionedTable
from .model import Link, Record, to_records

_SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "size": pa.int64(),
        "path": pa.string(),
        "conductance": pa.float64(),
        "singular_value": pa.float64(),
        "drift": pa.float64(),
        "event": pa.string(),
        "others": pa.list_(pa.int64()),
    }
)
# For each event: its text for the community in `id`, and for those in `others`.
EVENT_TEXTS = {
    "community_split": ("Split into", "Split from"),
    "community_merged": ("Merged from", "Merged into"),
    "community_born": ("New", None),
    "community_ended": ("Ended", None),
    "factor_born": ("New", None),
    "factor_ended": ("Ended", None),
    "factor_kept": ("Continued from", None),
}


def read_events(run: Run, step: str) -> pa.Table:
    """Read the rows of `step` in the change table of `run`."""
    events = read_parquet_rows(run.folder / CHANGES_FILENAME, 0, run.manifest["changes"])
    return events.filter(pc.equal(events["step"], step))


def open_run_table(store: IndexStore, run: Run, step: str) -> BlockTable:
    """Return a row for each community or factor of `step` in `run`, by id. Only the first call loads the result."""
    name = f"{run.name}-{run.steps.index(step)}"
    return open_block_table(store, name, lambda: PartitionedTable.from_arrow(_build_run_table(run, step)))


def find_run_record(table: BlockTable, community_id: int) -> Record:
    """Return the row of `community_id` in `table`, from `open_run_table`, or else a row of nulls."""
    row = table.search_sorted("id", community_id)
    records = [record for record in to_records(table.read_rows(row, row + 1)) if record["id"] == community_id]
    return records[0] if records else dict.fromkeys(_SCHEMA.names)


def link_event(text: str | None, related_ids: list[int] | None, run: Run) -> list[str | Link]:
    """Return the `text` of an event in `run`, followed by a link to each of `related_ids` in the run that has it."""
    if not text:
        return []
    run_name = run.manifest["previous"] if text.endswith("from") else run.name
    links = [Link(f"#{other}", "community", {"id": other, "run": run_name}) for other in related_ids or ()]
    return [text, *links]


def _build_run_table(run: Run, step: str) -> pa.Table:
    """Return the size and the event of each community or factor of `step` in `run`, sorted by id."""
    result = run[step]
    records: dict[int, dict[str, Any]] = {}
    if isinstance(result, HVSPResult):
        for record in to_records(result.tree.table.select(["community_id", "size", "path", "conductance"])):
            records[record.pop("community_id")] = record
    else:
        sizes = result.summary.get("factor_sizes") or [None] * result.rank
        for factor, (size, value) in enumerate(zip(sizes, result.summary["singular_values"], strict=True), 1):
            records[factor] = {"size": size, "singular_value": value}
    for event in to_records(read_events(run, step)):
        if event["event"] in EVENT_TEXTS:
            text, related_text = EVENT_TEXTS[event["event"]]
            record = records.setdefault(event["id"], {})
            record["drift"] = record.get("drift") or event["drift"]
            if event["others"] != [event["id"]] and "event" not in record:
                record |= {"event": text, "others": event["others"]}
            for other in event["others"] if related_text else ():
                if "event" not in records.setdefault(other, {}):
                    records[other] |= {"event": related_text, "others": [event["id"]]}
    return pa.Table.from_pylist([{"id": key, **records[key]} for key in sorted(records)], _SCHEMA)
