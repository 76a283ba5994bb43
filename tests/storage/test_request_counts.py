"""The number of requests that files and shuffles make to an object store."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import distfactor
from distfactor.engine import ShuffleReader, TaskExecutor, route_sections, shuffle_routing
from distfactor.errors import DamagedFileError
from distfactor.runtime.partitioning import Resources
from distfactor.storage.location import Location
from distfactor.storage.section_file import SectionFile, write_sections
from tests.support import generate_planted_edges, read_entries


@pytest.fixture
def requests(faulty_s3):
    """The list to which `faulty_s3` appends each request."""
    requests = []
    faulty_s3.after_request = requests.append
    return requests


@pytest.fixture
def memory_store(monkeypatch, tmp_path):
    """A directory of fsspec's memory file system, treated as an object store. It is far faster than moto."""
    monkeypatch.setattr(Location, "is_object_store", property(lambda location: not location.is_local))
    directory = Location.from_url(f"memory://{tmp_path.name}")
    yield directory
    directory.remove()


def test_small_file_takes_one_request_and_each_read_one_more(faulty_s3, requests, rng):
    location = Location.from_url(faulty_s3.url) / "file"
    values = rng.random(30_000)
    write_sections(location, {"values": (values, np.array([0, 10_000, 20_000, 30_000]))})
    file = SectionFile(location)
    for section in (1, 2):
        with file:
            assert np.array_equal(file.read("values", range(section, section + 1)), np.split(values, 3)[section])
    assert [request.split()[0] for request in requests] == ["PUT", "GET", "GET", "GET"]


@pytest.mark.parametrize("max_single_request_bytes", [4, 1000])
def test_interrupted_upload_keeps_the_previous_file(faulty_s3, monkeypatch, max_single_request_bytes):
    monkeypatch.setattr(
        "distfactor.storage.filesystems.atomic_write._MAX_SINGLE_REQUEST_BYTES", max_single_request_bytes
    )
    location = Location.from_url(faulty_s3.url) / "file"
    with location.create() as stream:
        assert [stream.write(b"pre"), stream.write(b"vious"), stream.tell()] == [3, 5, 8]
    with pytest.raises(KeyboardInterrupt), location.create() as stream:
        stream.write(b"partial")
        raise KeyboardInterrupt
    assert faulty_s3.get_objects() == {"file": b"previous"}


@pytest.mark.parametrize("remaining_bytes", [0, 1000, 100_000, 200_000, None])
def test_truncated_or_deleted_object_is_reported_as_damaged(faulty_s3, remaining_bytes):
    location = Location.from_url(faulty_s3.url) / "file"
    write_sections(location, {"values": (np.ones(30_000), np.array([0, 20_000, 30_000]))})
    if remaining_bytes is not None:
        location.write_bytes(faulty_s3.get_objects()["file"][:remaining_bytes])
    with pytest.raises(DamagedFileError), SectionFile(location) as file:
        if remaining_bytes is None:
            location.remove()
        file.read("values", range(1, 2))


@pytest.mark.parametrize(("sender_count", "receiver_count"), [(1, 1), (3, 40), (37, 5), (23, 29)])
def test_merge_rounds_deliver_every_section_in_sender_order(
    memory_store, monkeypatch, rng, sender_count, receiver_count
):
    monkeypatch.setattr(shuffle_routing, "_MAX_DIRECT_PAIRS_PER_TASK", 1)
    section_bounds = np.append(0, rng.integers(1, 4, receiver_count).cumsum()).tolist()
    section_ranges = list(map(range, section_bounds[:-1], section_bounds[1:], strict=True))
    sections = {}
    locations = [memory_store / f"sent-{sender}" if sender % 7 != 3 else None for sender in range(sender_count)]
    for sender, location in enumerate(locations):
        if location:
            sections[sender] = [rng.random(size) for size in rng.integers(3, size=section_bounds[-1])]
            array = np.concatenate(sections[sender]), np.cumsum([0, *map(len, sections[sender])])
            write_sections(location, {"all": array} | ({"even": array} if sender % 2 == 0 else {}))
    inputs = route_sections(TaskExecutor(), memory_store, locations, ["all", "even", "absent"], section_ranges)
    assert [shuffle_input.sections for shuffle_input in inputs] == section_ranges
    for shuffle_input in inputs:
        reader = ShuffleReader(shuffle_input)
        indices = shuffle_input.sections
        assert reader.senders.tolist() == list(sections)
        assert reader.get_sizes("all").tolist() == [[len(sent[i]) for i in indices] for sent in sections.values()]
        expected = [sent[index] for sender, sent in sections.items() if sender % 2 == 0 for index in indices]
        assert np.array_equal(reader.read_by_sender("even"), np.concatenate(expected))
        for index, actual in zip(indices, reader.iter_sections("all"), strict=True):
            assert np.array_equal(actual, np.concatenate([sent[index] for sent in sections.values()]))


def test_file_reads_per_task_stay_bounded_and_prefixes_are_spread(memory_store):
    class PlanningExecutor:
        def map(self, name, function, tasks):
            merge_tasks.extend(tasks)

    for task_count, max_reads_per_task in [(32, 32), (256, 32), (5500, 64)]:
        merge_tasks = []
        locations = [memory_store / str(index) for index in range(task_count)]
        section_ranges = [range(index, index + 1) for index in range(task_count)]
        inputs = route_sections(PlanningExecutor(), memory_store, locations, ["keys"], section_ranges)
        inputs += [shuffle_input for shuffle_input, _ in merge_tasks]
        assert sum(len(shuffle_input.files) for shuffle_input in inputs) <= max_reads_per_task * task_count
    prefix_counts = Counter(location.parent.name for _, location in merge_tasks)
    assert max(prefix_counts.values()) < len(merge_tasks) / 100


@pytest.mark.parametrize("kind", ["undirected", "bipartite"])
def test_graph_is_unchanged_by_merge_rounds(memory_store, monkeypatch, tmp_path, rng, kind):
    edges = generate_planted_edges(200, 2, 1500).map("id{}".format).assign(weight=rng.integers(1, 5, 1500))
    nodes = pd.DataFrame({"node": [f"id{index}" for index in range(0, 220, 2)]}).assign(name=lambda x: x["node"] + "!")
    (tmp_path / "edges").mkdir()
    for index in range(7):
        edges.iloc[index::7].to_parquet(tmp_path / "edges" / f"{index}.parquet", index=False)
    distfactor.configure(bucket_rows=16)
    options = {"kind": kind, "nodes": nodes, "repeats": "sum"}
    expected = distfactor.read_graph(tmp_path / "edges", **options)

    monkeypatch.setattr(shuffle_routing, "_MAX_DIRECT_PAIRS_PER_TASK", 1)
    monkeypatch.setattr("distfactor.engine.executor._get_local_resources", lambda: Resources(7, 1, 10**9))
    monkeypatch.setattr("distfactor.storage.file_cache.FileCache.add_file", lambda *_: False)
    split_weights = distfactor.engine.partition_by_weight
    for module in ("encoded_chunks", "node_index", "edge_shuffle"):
        monkeypatch.setattr(
            f"distfactor.graph.ingest.{module}.partition_by_weight", lambda *args: split_weights(*args[:3])
        )
    merged_arrays = set()
    merge_files = shuffle_routing._merge_files
    monkeypatch.setattr(
        shuffle_routing, "_merge_files", lambda names, task: merged_arrays.add(names[0]) or merge_files(names, task)
    )
    with distfactor.configure(work_dir=memory_store):
        actual = distfactor.read_graph(tmp_path / "edges", **options)
    assert merged_arrays >= {"keys", "keys-0", "positions"}
    assert actual.facts.fingerprint == expected.facts.fingerprint
    assert read_entries(actual) == read_entries(expected)
    assert actual.rows.ids.read_rows(0, actual.shape[0]).equals(expected.rows.ids.read_rows(0, expected.shape[0]))
