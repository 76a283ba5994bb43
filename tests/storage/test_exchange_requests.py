"""Every exchange between tasks reads a bounded number of files from an object store, and delivers the same data."""

from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import distfactor
from distfactor.engine import TaskExecutor, receive_table, route_tables, send_rows, shuffle_routing
from distfactor.hierarchy.recursion import assignments
from distfactor.runtime.partitioning import AxisPartition, Resources
from distfactor.storage.location import Location
from distfactor.storage.section_file import SectionFile
from tests.storage.test_request_counts import memory_store, requests  # noqa: F401
from tests.support import generate_planted_edges, index_by_id, read_entries

TASK_COUNT = 8
FAN_IN = 3


def test_requests_per_task_of_a_table_exchange_grow_slowly(faulty_s3, requests, monkeypatch):  # noqa: F811
    monkeypatch.setattr(shuffle_routing, "_MAX_DIRECT_PAIRS_PER_TASK", 2)
    requests_per_task = []
    for task_count in (9, 16):
        requests.clear()
        directory = Location.from_url(faulty_s3.url) / str(task_count)
        indices = np.arange(task_count)
        files = [
            send_rows(directory / str(sender), pa.table({"value": sender * 100 + indices}), indices, task_count)
            for sender in indices
        ]
        for receiver, shuffle_input in enumerate(route_tables(TaskExecutor(), directory, files, task_count)):
            assert receive_table(shuffle_input)["value"].to_pylist() == list(indices * 100 + receiver)
        requests_per_task.append(len(requests) / task_count)
    # Reading each sender's file would take 10 and 17 requests per task.
    assert requests_per_task[0] <= 8 and requests_per_task[1] <= 10


@pytest.fixture
def use_object_store(memory_store, monkeypatch):  # noqa: F811
    """A function that moves the work directory to an object store, and returns a counter of each file's readers."""
    distfactor.configure(bucket_rows=16)
    monkeypatch.setattr("distfactor.engine.executor._get_local_resources", lambda: Resources(1, TASK_COUNT, 10**10))

    def use_object_store():
        monkeypatch.setattr(shuffle_routing, "_MAX_DIRECT_PAIRS_PER_TASK", 1)
        monkeypatch.setattr(shuffle_routing, "_MAX_MERGE_FAN_IN", FAN_IN)
        monkeypatch.setattr("distfactor.storage.file_cache.FileCache.add_file", lambda *_: False)
        distfactor.configure(work_dir=memory_store)
        reader_counts = Counter()
        initialize_file = SectionFile.__init__

        def count_reader(file, location):
            reader_counts[location] += 1
            initialize_file(file, location)

        monkeypatch.setattr(SectionFile, "__init__", count_reader)
        return reader_counts

    return use_object_store


def get_max_readers(reader_counts, name_part):
    """Return the maximum number of readers of a file whose name contains `name_part`. There must be such a file."""
    return max(count for location, count in reader_counts.items() if name_part in location.name)


def test_contraction_and_moves_are_merged(use_object_store):
    graph = distfactor.read_graph(generate_planted_edges(120, 3, 400))
    expected = index_by_id(distfactor.hvsp(graph, granularity="coarse").nodes)
    reader_counts = use_object_store()
    pd.testing.assert_frame_equal(index_by_id(distfactor.hvsp(graph, granularity="coarse").nodes), expected)
    assert get_max_readers(reader_counts, "lists-") <= FAN_IN
    assert get_max_readers(reader_counts, "moves-") == get_max_readers(reader_counts, "reduced-") == 1


def test_assignments_are_merged(use_object_store, memory_store, rng):  # noqa: F811
    reader_counts = use_object_store()
    axis = AxisPartition(100, 10)
    expected_vertices = np.zeros(100, int)
    expected_scores = np.full((100, 2), np.nan, np.float32)
    files = []
    for index in range(TASK_COUNT):
        rows = np.unique(rng.integers(10 * index, 100, 30))
        scores = rng.random(len(rows), np.float32)
        expected_vertices[rows] = index + 1
        expected_scores[rows, index % 2] = scores
        location = memory_store / f"assigned-{index}"
        file = assignments.write_assignment_file(location, axis, rows, 0 * rows, [(1 + index % 2, scores)])
        files.append(file.remap_vertices(np.array([index + 1])))
    row_ranges = axis.split(TASK_COUNT)
    writers = [
        assignments.StoredMatrixWriter.from_ranges(memory_store / name, row_ranges, width, dtype)
        for name, width, dtype in [("vertices", 1, np.int32), ("scores", 2, np.float32)]
    ]
    for shuffle_input in assignments.route_assignment_files(TaskExecutor(), memory_store, files, row_ranges):
        assignments.merge_assignment_files(files, *writers, shuffle_input)
    assert get_max_readers(reader_counts, "assigned-") <= FAN_IN
    np.testing.assert_array_equal(writers[0].matrix.read_range(0, 100)[:, 0], expected_vertices)
    np.testing.assert_array_equal(writers[1].matrix.read_range(0, 100), expected_scores)


def test_sort_of_a_local_community_is_merged(use_object_store):
    graph = distfactor.read_graph(generate_planted_edges(150, 3, 900))

    def find_community():
        return index_by_id(distfactor.local_community(graph, [0, 3], solver="exact", rule="modularity").nodes)

    expected = find_community()
    reader_counts = use_object_store()
    pd.testing.assert_frame_equal(find_community(), expected)
    for topic in ("sorted-", "ranked-"):
        assert get_max_readers(reader_counts, topic) <= FAN_IN


def test_join_is_merged(use_object_store, monkeypatch):
    edges = generate_planted_edges(150, 3, 900)
    expected = read_entries(distfactor.read_graph(edges))
    reader_counts = use_object_store()
    monkeypatch.setattr("distfactor.graph.node_tables.shuffle_join._JOIN_PARTITION_ROWS", 16)
    nodes = pd.DataFrame({"node": range(150), "age": range(1000, 1150)})
    graph = distfactor.add_edges(distfactor.read_graph(edges[:600], nodes=nodes), edges[600:])
    assert read_entries(graph) == expected
    assert index_by_id(graph.nodes)["age"].tolist() == nodes["age"].tolist()
    assert get_max_readers(reader_counts, "matches-") <= FAN_IN
