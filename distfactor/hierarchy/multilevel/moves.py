"""Rounds of node moves on one level.

A round has a step for each colour. In a step, tasks propose moves for the active nodes of that colour, and each process
then applies all proposals, in node order, to its replica of the labels. The result is therefore independent of the
number of tasks. A level of at most `level_graph._MAX_SERIAL_ENTRIES` entries is processed sequentially in one task.
"""

import functools
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..._typing import Array
from ...engine import Session, reduce_files
from ...kernels.buffers import empty, take, zeros
from ...storage.location import Location
from ...storage.section_file import SectionFile, write_sections
from .level_graph import COLOR_COUNT, LevelGraph
from .move_kernels import (
    PROPOSAL_LENGTH,
    MoveState,
    Objective,
    add_to_totals,
    apply_moves,
    choose_moves,
    deactivate_color,
    find_first_members,
    sum_external_weights,
)
from .replicas import release_replica, synchronize_replica
from .workspace import Partition, Workspace, read_array

_NO_VALUES = np.empty(0, np.uint32)
_NO_FLAGS = np.empty(0, bool)
_TOTALS_COLUMNS = ("communities", "volumes", "values")


class RoundLimit(NamedTuple):
    """The stopping condition of the rounds of moves."""

    max_rounds: int
    min_move_fraction: float  # rounds stop after one in which at most this fraction of the nodes moved


class _Step(NamedTuple):
    """The proposals of one colour, in a file for each task."""

    number: int
    task_count: int
    merged_files: tuple[Location, ...] = ()  # if any, they are read instead of the tasks' files


@dataclass(frozen=True)
class _MoveLog:
    """The initial labels of a sequence of rounds and the steps so far, which together define a `MoveState`."""

    graph: LevelGraph
    objective: Objective
    start: Partition | None
    parents: Partition | None
    movable: Location | None
    directory: Location | None = None  # has the proposals and the partial totals
    token: str = ""
    log: tuple[_Step, ...] = ()
    totals_files: tuple[Location, ...] = ()  # if any, they have the initial totals, and no replica reads the shards

    def get_location(self, *key: object) -> Location:
        """Return the file in `directory` that `key` identifies."""
        assert self.directory is not None
        return self.directory.get_sharded_child("-".join(map(str, key)))

    def list_proposal_files(self, step: _Step) -> Sequence[Location]:
        return step.merged_files or [self.get_location("moves", step.number, index) for index in range(step.task_count)]

    def build_state(self) -> MoveState:
        """Return the state before any move, with every node active."""
        node_count = self.graph.node_count
        if self.start is None:
            labels = first_members = np.arange(node_count, dtype=np.uint32)
        else:
            start_labels = self.start.read_labels()
            first_members = find_first_members(start_labels, self.start.community_count)
            labels = take(first_members, start_labels)
        totals = zeros((node_count + 1, 2))
        for columns in map(_read_totals, self.totals_files):
            add_to_totals(totals, first_members, *columns)
        if not self.totals_files:
            for node_columns in self.iter_node_totals(labels, range(len(self.graph.shards))):
                add_to_totals(totals, labels, *node_columns)
        active = np.full(node_count // 64 + 1, np.iinfo(np.uint64).max, np.uint64)
        parents = _NO_VALUES if self.parents is None else self.parents.read_labels()
        movable = _NO_FLAGS if self.movable is None else read_array(self.movable)
        if len(parents) and not len(movable):
            movable = (np.bincount(parents) > 1).take(parents)  # a node that is alone in its parent has no target
        return MoveState(labels, totals, active, parents, movable)

    def iter_node_totals(self, labels: Array, shard_indices: range) -> Iterator[Sequence[Array]]:
        """Yield the nodes of each of `shard_indices`, and what they add to the two totals of their `labels`."""
        if self.objective.uses_map_equation and self.start is not None:
            for lists in self.graph.iter_shards(shard_indices):
                yield lists.nodes, lists.volumes, sum_external_weights(lists, labels)
        else:
            names = ["nodes", "volumes", "cuts" if self.objective.uses_map_equation else "sizes"]
            yield from self.graph.iter_fields(names, shard_indices)

    def apply_update(self, state: MoveState, update: _Step) -> None:
        """Apply the proposals of the step `update` to `state`, and activate the nodes that they affect."""
        deactivate_color(state.active, update.number % COLOR_COUNT, self.graph.seed)
        for location in self.list_proposal_files(update):
            with SectionFile(location) as file:
                np.bitwise_or(state.active, file.read("activated"), out=state.active)
                apply_moves(file.read("proposals"), state, self.objective, self.graph.total_volume)


def move_nodes(
    workspace: Workspace,
    graph: LevelGraph,
    objective: Objective,
    limit: RoundLimit,
    start: Partition | None = None,
    parents: Partition | None = None,
    movable: Location | None = None,
) -> Partition:
    """Improve the partition `start`, by default the singletons, by moving one node at a time.

    No community extends beyond one of `parents`, provided that none in `start` does. If `movable` is given, only the
    nodes that its Boolean array marks may move.
    """
    moves = _MoveLog(graph, objective, start, parents, movable)
    if graph.is_serial:
        workspace.processed_entry_count += graph.entry_count
        workspace.report_progress(f"{graph.node_count:,} nodes")
        return workspace.compute_partition("move-nodes", _move_sequentially, moves, limit)
    partition, _ = workspace.run_checkpointed(lambda: (_move_concurrently(workspace, moves, limit), None))
    assert partition is not None
    return partition


def _move_concurrently(workspace: Workspace, moves: _MoveLog, limit: RoundLimit) -> Partition:
    """Run the rounds of `moves`, with a task per slot in each step, and return the final partition."""
    graph = moves.graph
    directory = workspace.create_location("moves").make_directory()
    moves = replace(moves, directory=directory, token=uuid.uuid4().hex)
    shard_count = len(graph.shards)
    batches = workspace.split_range(shard_count)
    # Singletons' totals are as large as the shards' fields, so summing them first only saves requests.
    if moves.start is not None or moves.get_location("totals").is_object_store:
        files = workspace.map_batches("sum-totals", _write_partial_totals, shard_count, moves)
        moves = replace(moves, totals_files=tuple(reduce_files(workspace.executor, directory, files, _merge_totals)))
        if moves.start is not None and moves.objective.uses_map_equation:
            workspace.processed_entry_count += graph.entry_count
    try:
        # A step is too short for Dask tasks, which also would not give each worker exactly its share.
        with Session(1, workspace.executor, "move-nodes") as session:
            for round_index in range(limit.max_rounds):
                session.rebalance_if_workers_changed()
                move_count = 0
                for _ in range(COLOR_COUNT):
                    counts = session.map_items(functools.partial(_propose_moves, moves, batches), batches)
                    moves = _append_step(workspace, moves, len(batches))
                    move_count += sum(task_move_count for task_move_count, _ in counts)
                    workspace.processed_entry_count += sum(read_count for _, read_count in counts)
                workspace.report_progress(f"{graph.node_count:,} nodes, round {round_index + 1}, {move_count:,} moves")
                if move_count <= limit.min_move_fraction * graph.node_count:
                    break
            partition = workspace.compute_partition("write-labels", _get_final_labels, moves)
            session.map_items(functools.partial(release_replica, moves.token), range(workspace.executor.slot_count))
    finally:
        release_replica(moves.token)
    return partition


def _move_sequentially(moves: _MoveLog, limit: RoundLimit) -> Array:
    """Run all rounds in this task, applying each move immediately, and return the labels."""
    graph = moves.graph
    state = moves.build_state()
    lists = graph.read_all()
    for _ in range(limit.max_rounds):
        move_count, _, _ = choose_moves(
            lists, state, moves.objective, graph.total_volume, graph.seed, state.active, _NO_VALUES
        )
        if move_count <= limit.min_move_fraction * graph.node_count:
            break
    return state.labels


def _write_partial_totals(moves: _MoveLog, shard_indices: range) -> Location:
    """Write the totals of the initial communities over the nodes in `shard_indices`, and return the file."""
    graph = moves.graph
    start = moves.start
    labels = _NO_VALUES if start is None else start.read_labels()
    shard_columns = moves.iter_node_totals(labels, shard_indices)
    if start is None or start.community_count * len(graph.shards) > graph.node_count * len(shard_indices):
        # A row for each community would take more memory than one for each of these nodes.
        nodes, *columns = map(np.concatenate, zip(*shard_columns, strict=True))
        columns.insert(0, nodes if start is None else take(labels, nodes))
    else:
        totals = zeros((start.community_count + 1, 2))
        for node_columns in shard_columns:
            add_to_totals(totals, labels, *node_columns)
        communities = np.flatnonzero(totals[:-1, 0]).astype(np.uint32)
        columns = [communities, totals[communities, 0], totals[communities, 1]]
    location = moves.get_location("totals", shard_indices.start)
    write_sections(location, dict(zip(_TOTALS_COLUMNS, columns, strict=True)))
    return location


def _read_totals(location: Location) -> list[Array]:
    with SectionFile(location) as file:
        return [*map(file.read, _TOTALS_COLUMNS)]


def _merge_totals(inputs: Sequence[Location], output: Location) -> None:
    """Write the concatenated partial totals of `inputs` to `output`."""
    columns = map(np.concatenate, zip(*map(_read_totals, inputs), strict=True))
    write_sections(output, dict(zip(_TOTALS_COLUMNS, columns, strict=True)))


def _propose_moves(moves: _MoveLog, batches: list[range], shard_indices: range) -> tuple[int, int]:
    """Write the next step's proposals for `shard_indices`, one of `batches`. Return the moves and entries read."""
    graph = moves.graph
    state = synchronize_replica(moves)
    step_index = len(moves.log)
    activated = np.zeros(len(state.active), np.uint64)
    proposals = []
    move_count = 0
    read_count = 0
    for index in shard_indices:
        lists = graph.read_color(index, step_index % COLOR_COUNT)
        buffer = empty(PROPOSAL_LENGTH * (len(lists.nodes) + 1) + 2 * len(lists.neighbors), np.uint32)
        shard_move_count, length, shard_read_count = choose_moves(
            lists, state, moves.objective, graph.total_volume, graph.seed, activated, buffer
        )
        proposals.append(buffer[:length].copy())
        move_count += shard_move_count
        read_count += shard_read_count
    arrays = {"proposals": np.concatenate(proposals) if len(proposals) > 1 else proposals[0], "activated": activated}
    write_sections(moves.get_location("moves", step_index, batches.index(shard_indices)), arrays)
    return move_count, read_count


def _append_step(workspace: Workspace, moves: _MoveLog, task_count: int) -> _MoveLog:
    """Return `moves` with the step that `task_count` tasks have proposed. Every process reads all of its files."""
    assert moves.directory is not None
    step = _Step(len(moves.log), task_count)
    files = reduce_files(workspace.executor, moves.directory, moves.list_proposal_files(step), _merge_proposals)
    if len(files) < task_count:
        step = step._replace(merged_files=tuple(files))
    return replace(moves, log=(*moves.log, step))


def _merge_proposals(inputs: Sequence[Location], output: Location) -> None:
    """Write the proposals of `inputs`, in order, and the union of the nodes that they activate to `output`."""
    proposals = []
    activated: Any = np.uint64(0)
    for location in inputs:
        with SectionFile(location) as file:
            proposals.append(file.read("proposals"))
            activated |= file.read("activated")
    write_sections(output, {"proposals": np.concatenate(proposals), "activated": activated})


def _get_final_labels(moves: _MoveLog) -> Array:
    """Return the labels after all steps of `moves`."""
    return synchronize_replica(moves).labels
