"""Delta and Iceberg tables give the rows that the readers of deltalake and pyiceberg give."""

import base64
import datetime
import json
import struct
import uuid
import zlib
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from deltalake import DeltaTable, WriterProperties, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestWriterV2,
    write_manifest_list,
)
from pyiceberg.typedef import Record
from pyroaring import BitMap64

from distfactor import InputError, MissingInputError, add_edges, read_graph
from distfactor.cli import cli
from distfactor.io import parquet
from tests.support import read_entries

FIRST_DAY = datetime.date(2024, 3, 1)


def generate_rows(day, row_count=40):
    """Return edges of the day at offset `day`, at times up to the last microsecond of that day."""
    rng = np.random.default_rng(day)
    date = FIRST_DAY + datetime.timedelta(day)
    start = datetime.datetime.combine(date, datetime.time(), datetime.UTC)
    times = [start + datetime.timedelta(microseconds=int(value)) for value in np.linspace(0, 864e8 - 1, row_count)]
    return pa.table(
        {
            "src": rng.integers(20, size=row_count),
            "dst": rng.integers(20, size=row_count),
            "weight": rng.integers(1, 9, row_count) * 1.0,
            "day": [date] * row_count,
            "site": ["a b%20c", None] * (row_count // 2),
            "ts": times,
        }
    )


def assert_same_rows(table_input, expected_rows, **options):
    """Assert that `read_graph` of `table_input` has the summed weights of the Arrow table `expected_rows`."""
    expected = pa.table(expected_rows).to_pandas().groupby(["src", "dst"])["weight"].sum().to_dict()
    assert read_entries(read_graph(table_input, kind="directed", **options)) == expected


def scan_delta(path, predicate=None, **options):
    return pa.table(DeltaTable(path, **options).scan(predicate=predicate))


def commit_delta_actions(path, *actions):
    """Append a commit of `actions` to the log at `path`, for the operations that deltalake cannot write."""
    version = DeltaTable(path).version() + 1
    (path / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def read_delta_actions(path, name):
    """Return the actions of type `name` in the first commit of the table at `path`."""
    lines = (path / f"_delta_log/{0:020}.json").read_text().splitlines()
    return [action[name] for action in map(json.loads, lines) if name in action]


def serialize_deletion_vector(positions):
    return struct.pack("<I", 1681511377) + BitMap64(positions).serialize()


def frame_deletion_vector(data):
    return struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))


def test_delta_versions_with_delete_update_and_compaction(tmp_path, client):
    for day in (0, 1, 1):
        write_deltalake(tmp_path, generate_rows(day), mode="append", partition_by=["day", "site"])
    table = DeltaTable(tmp_path)
    table.delete("src < 4")
    table.update({"weight": "weight + 100"}, predicate="dst > 15")
    table.optimize.compact()
    table.create_checkpoint()
    assert_same_rows(tmp_path, scan_delta(tmp_path))
    assert_same_rows(tmp_path, scan_delta(tmp_path, version=3), snapshot=3)
    expected_rows = scan_delta(tmp_path, "day = '2024-03-02' and site = 'a b%20c' and src > 7")
    assert_same_rows(tmp_path, expected_rows, filters=["day>2024-03-01", "site=a b%20c", "src>7"])


@pytest.mark.parametrize("mapping_mode", ["name", "id"])
def test_delta_renamed_columns(tmp_path, mapping_mode):
    configuration = {"delta.columnMapping.mode": mapping_mode}
    write_deltalake(tmp_path, generate_rows(0), partition_by=["day"], configuration=configuration)
    (metadata,) = read_delta_actions(tmp_path, "metaData")
    schema = json.loads(metadata["schemaString"])
    for field in schema["fields"]:
        field["name"] = {"src": "dst", "dst": "src", "day": "date"}.get(field["name"], field["name"])
    metadata |= {"schemaString": json.dumps(schema), "partitionColumns": ["date"]}
    commit_delta_actions(tmp_path, {"metaData": metadata})
    assert scan_delta(tmp_path)["src"].to_pylist() == generate_rows(0)["dst"].to_pylist()
    assert_same_rows(tmp_path, scan_delta(tmp_path, "src > 7"), filters=["date=2024-03-01", "src>7"])
    assert_same_rows(tmp_path, generate_rows(0), snapshot=0)


@pytest.mark.parametrize("storage_type", ["u", "i", "p"])
def test_delta_deletion_vector_spans_splits(tmp_path, monkeypatch, storage_type):
    monkeypatch.setattr(parquet, "_SPLIT_ROWS", 10)
    options = {"configuration": {"delta.enableDeletionVectors": "true"}}
    write_deltalake(tmp_path, generate_rows(0), writer_properties=WriterProperties(max_row_group_size=7), **options)
    data = serialize_deletion_vector([0, 6, 7, 20, 39])
    file_id = uuid.uuid4()
    vector_file = tmp_path / f"ab/deletion_vector_{file_id}.bin"
    vector_file.parent.mkdir()
    vector_file.write_bytes(b"\x01" + frame_deletion_vector(data))
    references = {
        "u": {"pathOrInlineDv": f"ab{base64.z85encode(file_id.bytes).decode()}", "offset": 1},
        "i": {"pathOrInlineDv": base64.z85encode(data + bytes(-len(data) % 4)).decode()},
        "p": {"pathOrInlineDv": vector_file.as_uri(), "offset": 1},
    }
    vector = {"storageType": storage_type, "sizeInBytes": len(data), "cardinality": 5, **references[storage_type]}
    (add,) = read_delta_actions(tmp_path, "add")
    remove = {"path": add["path"], "dataChange": True}
    commit_delta_actions(tmp_path, {"remove": remove}, {"add": add | {"deletionVector": vector}})
    assert len(scan_delta(tmp_path)) == 35
    assert_same_rows(tmp_path, scan_delta(tmp_path, "src > 2"), filters=["src>2"])
    if storage_type == "u":
        vector_file.write_bytes(vector_file.read_bytes()[:-6] + bytes(6))
        with pytest.raises(InputError, match=r"deletion vector.*damaged"):
            read_graph(tmp_path)


def test_delta_statistics_prune_files_and_keep_truncated_timestamps(tmp_path):
    write_deltalake(tmp_path, generate_rows(0))
    (first_file,) = DeltaTable(tmp_path).file_uris()
    write_deltalake(tmp_path, generate_rows(2), mode="append")
    Path(first_file).unlink()
    assert_same_rows(tmp_path, generate_rows(2)[-1:], filters=["ts>2024-03-03T23:59:59.9995"])
    with pytest.raises(MissingInputError, match="no rows with ts >= 2024-04-01"):
        read_graph(tmp_path, filters=["ts>=2024-04-01"])


def test_delta_column_that_older_files_lack_is_null(tmp_path):
    write_deltalake(tmp_path, generate_rows(0).drop_columns("site"))
    write_deltalake(tmp_path, generate_rows(1), mode="append", schema_mode="merge")
    assert_same_rows(tmp_path, scan_delta(tmp_path, "site != 'x'"), filters=["site!=x"])


def test_delta_on_s3_uses_fsspec_options(s3, tmp_path):
    write_deltalake(tmp_path, generate_rows(0), partition_by=["site"])
    DeltaTable(tmp_path).delete("src < 4")
    fsspec.filesystem("s3").put(f"{tmp_path}/", f"{s3}/table", recursive=True)
    assert_same_rows(f"{s3}/table", scan_delta(tmp_path))


def test_delta_errors_and_command_line(tmp_path):
    path = tmp_path / "table"
    write_deltalake(path, generate_rows(0))
    result = CliRunner().invoke(
        cli, ["ingest", str(path), "-o", str(tmp_path / "store"), "--snapshot", "0", "--kind", "directed"]
    )
    assert result.exit_code == 0, result.output
    assert_same_rows(tmp_path / "store", generate_rows(0))
    for snapshot in (5, -1, "last-week"):
        with pytest.raises(InputError, match=f"Delta table .* at snapshot={snapshot!r}"):
            read_graph(path, snapshot=snapshot)
    with pytest.raises(InputError, match="snapshot applies only"):
        read_graph(generate_rows(0), snapshot=0)
    features = {"readerFeatures": ["futureFeature"], "writerFeatures": ["futureFeature"]}
    commit_delta_actions(path, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(InputError, match="futureFeature"):
        read_graph(path)


@pytest.fixture
def create_iceberg_table(tmp_path, monkeypatch):
    """A function that creates the empty table `events.edges` in the SQLite catalog `local`, with `properties`."""

    def create_iceberg_table(**properties):
        properties = {"uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": tmp_path.as_uri()} | properties
        monkeypatch.setattr("pyiceberg.catalog._ENV_CONFIG.config", {"catalog": {"local": properties}})
        catalog = SqlCatalog("local", **properties)
        catalog.create_namespace("events")
        return catalog.create_table("events.edges", generate_rows(0).schema)

    return create_iceberg_table


class DeleteManifestWriter(ManifestWriterV2):
    """Writes a manifest of delete files, which pyiceberg can read but has no writer for."""

    def content(self):
        return ManifestContent.DELETES


def add_iceberg_delete_file(table, path, content, file_format):
    """Add the delete file at `path` to the current snapshot of `table`, by rewriting the snapshot's manifest list."""
    snapshot = table.current_snapshot()
    manifests = snapshot.manifests(table.io)
    delete_file = DataFile.from_args(
        content=content,
        file_path=path.as_uri(),
        file_format=file_format,
        partition=Record(),
        record_count=3,
        file_size_in_bytes=path.stat().st_size,
    )
    ids = {"snapshot_id": snapshot.snapshot_id}
    manifest_file = table.io.new_output(f"{path.as_uri()}.avro")
    with DeleteManifestWriter(table.spec(), table.schema(), manifest_file, snapshot.snapshot_id, "deflate") as writer:
        writer.add_entry(ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, data_file=delete_file, **ids))
    list_file = table.io.new_output(snapshot.manifest_list)
    with write_manifest_list(2, list_file, snapshot.snapshot_id, None, snapshot.sequence_number, "deflate") as lister:
        lister.add_manifests([*manifests, writer.to_manifest_file()])


def test_iceberg_snapshots_with_delete_update_compaction_and_rename(create_iceberg_table):
    table = create_iceberg_table()
    table.append(generate_rows(0))
    first_id = table.current_snapshot().snapshot_id
    table.manage_snapshots().create_tag(first_id, "first").commit()
    table.overwrite(table.scan().to_arrow())  # a compaction
    table.update_spec().add_identity("day").commit()
    table.append(pa.concat_tables([generate_rows(1), generate_rows(2)]))
    table.delete("src < 4")
    table.overwrite(generate_rows(3).filter(pa.compute.field("dst") > 15), "dst > 15")
    for old_name, new_name in [("src", "temporary"), ("dst", "src"), ("temporary", "dst")]:
        table.update_schema().rename_column(old_name, new_name).commit()
    assert_same_rows("events.edges", table.scan().to_arrow(), catalog="local")
    expected_rows = table.scan("day != '2024-03-02' and src > 7").to_arrow()
    assert_same_rows(table.metadata_location, expected_rows, filters=["day!=2024-03-02", "src>7"])
    for snapshot in (first_id, str(first_id), "first"):
        assert_same_rows("events.edges", generate_rows(0), catalog="local", snapshot=snapshot)


@pytest.mark.parametrize("file_format", [FileFormat.PARQUET, FileFormat.PUFFIN])
def test_iceberg_position_deletes(create_iceberg_table, tmp_path, file_format):
    table = create_iceberg_table()
    table.append(generate_rows(0))
    (task,) = table.scan().plan_files()
    table.append(generate_rows(1))
    path = tmp_path / "deletes"
    if file_format == FileFormat.PARQUET:
        pq.write_table(pa.table({"file_path": [task.file.file_path] * 3, "pos": [0, 17, 39]}), path)
    else:
        blob = frame_deletion_vector(serialize_deletion_vector([0, 17, 39]))
        entry = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
        entry |= {"offset": 4, "length": len(blob), "properties": {"referenced-data-file": task.file.file_path}}
        footer = json.dumps({"blobs": [entry]}).encode()
        path.write_bytes(b"PFA1" + blob + b"PFA1" + footer + struct.pack("<ii", len(footer), 0) + b"PFA1")
    add_iceberg_delete_file(table, path, DataFileContent.POSITION_DELETES, file_format)
    assert len(table.scan().to_arrow()) == 77
    assert_same_rows(table.metadata_location, table.scan().to_arrow())


def test_iceberg_equality_deletes_are_rejected(create_iceberg_table, tmp_path):
    table = create_iceberg_table()
    table.append(generate_rows(0))
    pq.write_table(pa.table({"src": [1, 2, 3]}), tmp_path / "deletes")
    add_iceberg_delete_file(table, tmp_path / "deletes", DataFileContent.EQUALITY_DELETES, FileFormat.PARQUET)
    with pytest.raises(InputError, match="has equality delete files"):
        read_graph(table.metadata_location)


def test_iceberg_statistics_prune_files_and_imported_files_use_name_mapping(create_iceberg_table, tmp_path):
    table = create_iceberg_table()
    for day in (0, 1):
        pq.write_table(generate_rows(day), tmp_path / f"{day}.parquet")
    table.add_files([(tmp_path / f"{day}.parquet").as_uri() for day in (0, 1)])
    table.update_schema().rename_column("ts", "time").commit()
    (tmp_path / "0.parquet").unlink()
    assert_same_rows(table.metadata_location, generate_rows(1), filters=["time>=2024-03-02"])


def test_iceberg_on_s3_uses_catalog_credentials(create_iceberg_table, s3, s3_server):
    credentials = {"s3.access-key-id": "dummy-key", "s3.secret-access-key": "dummy-secret", "s3.region": "eu-west-1"}
    file_io = {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO", "s3.endpoint": s3_server}
    table = create_iceberg_table(warehouse=s3, **credentials, **file_io)
    table.append(generate_rows(0))
    assert_same_rows("events.edges", generate_rows(0), catalog="local")
    assert_same_rows(table.metadata_location, generate_rows(0))


def test_iceberg_root_requires_version_hint_and_errors_name_their_cause(create_iceberg_table, tmp_path):
    table = create_iceberg_table()
    with pytest.raises(MissingInputError, match="has no snapshot"):
        read_graph("events.edges", catalog="local")
    table.append(generate_rows(0))
    metadata_file = Path.from_uri(table.metadata_location)
    with pytest.raises(InputError, match=f"only its catalog knows.*The newest is {metadata_file}"):
        read_graph(table.location())
    (metadata_file.parent / "version-hint.text").write_text(metadata_file.name)
    assert_same_rows(table.location(), generate_rows(0))
    with pytest.raises(MissingInputError, match=r"no table events\.other"):
        read_graph("events.other", catalog="local")
    with pytest.raises(InputError, match="Define the catalog"):
        read_graph("events.edges", catalog="undefined")
    with pytest.raises(InputError, match=r"no snapshot 'v9'.*main"):
        read_graph(metadata_file, snapshot="v9")


def test_schema_change_does_not_make_added_files_new(tmp_path):
    rows = pa.table({"src": [1, 2], "dst": [2, 3], "weight": [2.0, 3.0]})
    write_deltalake(tmp_path / "table", rows)
    graph = read_graph(tmp_path / "table")
    write_deltalake(tmp_path / "table", rows.append_column("note", [["a", "b"]]), mode="append", schema_mode="merge")
    with pytest.raises(InputError, match="already has the rows of 1 of the 2 files"):
        add_edges(graph, tmp_path / "table")


def test_compacted_partition_is_not_added_again(tmp_path):
    path = tmp_path / "table"
    for day, source in [(1, 1), (1, 2), (2, 3)]:
        rows = pa.table({"src": [source], "dst": [9], "weight": [2.0], "day": [day]})
        write_deltalake(path, rows, mode="append", partition_by=["day"])
    graph = read_graph(path, filters=["day == 1"])
    DeltaTable(path).optimize.compact()
    with pytest.raises(InputError, match="have been rewritten"):
        add_edges(graph, path)
    assert read_entries(add_edges(graph, path, filters=["day == 2"])) == read_entries(read_graph(path))
