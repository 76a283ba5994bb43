"""The split decision of one subgraph in a session, whose matrices are stored in files so that they outlive it."""

from typing import NamedTuple

import numpy as np

from ..._typing import Array
from ...engine import BlockRows, Session, StoredMatrix, save
from ...graph.placement.selection import find_reordering
from ...runtime.partitioning import RowRange
from ...storage.location import Location
from ..options import HVSPOptions
from ..splitting.split_decision import ComponentSeparation, LeafDecision, SplitDecision, decide_split
from .assignments import AssignmentFile, write_assignment_file
from .stored_subgraph import PendingSubgraph, StoredSubgraph
from .subgraph import DistributedSubgraph


class StoredSeparation(NamedTuple):
    """A `ComponentSeparation` in files, which outlive its session."""

    labels: StoredMatrix
    row_entry_counts: StoredMatrix


class StoredBisection(NamedTuple):
    """A `Bisection` in files, which outlive its session."""

    children: StoredMatrix
    assignment_files: list[AssignmentFile]
    sizes: tuple[int, int]
    entry_counts: Array  # an upper bound on each child's matrix entries
    is_tied: bool


type StoredDecision = LeafDecision | StoredSeparation | StoredBisection


class SessionOutcome(NamedTuple):
    """The decision of one subgraph's session."""

    decision: StoredDecision
    processed_entry_count: int
    has_changed_workers: bool


def decide_split_in_session(
    options: HVSPOptions, row_bytes: int, item: tuple[PendingSubgraph, Location]
) -> SessionOutcome:
    """Compute the split decision for the subgraph of `item` in a new session. Its location gets the assignments."""
    pending, directory = item
    graph = pending.source.graph
    with graph.session("hvsp", row_bytes) as session:
        initial_executor = session.executor
        subgraph = open_subgraph(pending, session)
        decision = _store_decision(pending, subgraph, decide_split(subgraph, options), directory)
    return SessionOutcome(decision, session.passes * graph.facts.entry_count, session.executor is not initial_executor)


def open_subgraph(pending: PendingSubgraph, session: Session) -> DistributedSubgraph:
    """Open `pending` in `session` on its source's tiles, with degree 0 for the rows outside its group."""
    graph = pending.source.graph
    degrees = graph.rows.load_degrees(session)
    if pending.groups is not None:
        degrees = degrees * pending.groups.open(session).map(np.equal, pending.group, dtype=bool)
    load_components = None if pending.is_connected else lambda: graph.components
    reordering = find_reordering(graph, session.placement)
    return DistributedSubgraph(
        graph.rows.tiles,
        pending.size,
        degrees,
        graph.facts.weighted,
        graph.is_float32_safe,
        load_components,
        reordering,
    )


def _store_decision(
    pending: PendingSubgraph, subgraph: DistributedSubgraph, decision: SplitDecision, directory: Location
) -> StoredDecision:
    """Write the tall matrices of `decision` to files, and the assignments of a bisection to `directory`."""
    if isinstance(decision, LeafDecision):
        return decision
    row_entry_counts = subgraph.pattern.degrees
    if isinstance(decision, ComponentSeparation):
        return StoredSeparation(*save([decision.labels, row_entry_counts]))
    arguments = (decision.scores, BlockRows, pending.source, pending.level + 1, directory)
    files = decision.children.reduce(_write_block_assignments, *arguments, merge=None)
    (children,) = save([decision.children])
    entry_counts = decision.children.reduce(_count_entries_by_child, row_entry_counts)
    return StoredBisection(children, files, decision.sizes, entry_counts, decision.is_tied)


def _write_block_assignments(
    children: Array, scores: Array, rows: RowRange, source: StoredSubgraph, level: int, directory: Location
) -> AssignmentFile:
    """Write the `children` and `scores` of the scored nodes among `rows` of `source` to a file in `directory`."""
    vertices = np.where(np.isnan(scores[:, 0]), -1, children[:, 0])
    location = directory / f"record-{rows.buckets.start}-{rows.buckets.stop}"
    original_rows = source.read_original_rows(rows)
    return write_assignment_file(location, source.original_axis, original_rows, vertices, [(level, scores[:, 0])])


def _count_entries_by_child(children: Array, row_entry_counts: Array) -> Array:
    """Sum `row_entry_counts` over the rows of child 0 and of child 1."""
    return np.bincount(children[:, 0] + 1, row_entry_counts[:, 0], 3)[1:]
