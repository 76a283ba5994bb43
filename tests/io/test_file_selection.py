"""Selection of the data files of a directory or a glob, and rejection of Delta, Hudi and Iceberg tables."""

import io
import logging
import re

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distfactor
from distfactor import InputError, read_graph
from tests.support import read_entries

TABLE_LOG_PATHS = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-5e1f.metadata.json",
}


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    """The URL of an empty directory, on the local file system or on the mock S3 server."""
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("s3")


def write_file(url, content=b""):
    """Write the bytes `content` to the fsspec `url`."""
    with fsspec.open(url, "wb") as stream:
        stream.write(content)


def encode_parquet(**columns):
    """Return the bytes of a Parquet file with the given `columns`."""
    stream = io.BytesIO()
    pq.write_table(pa.table(columns), stream)
    return stream.getvalue()


@pytest.mark.parametrize("table_format", TABLE_LOG_PATHS)
@pytest.mark.exhaustive_cases("s3-(Hudi|Iceberg)")
def test_read_graph_rejects_table_format_and_reports_its_root(root, table_format):
    table_root = f"{root}/warehouse/edges"
    write_file(f"{table_root}/{TABLE_LOG_PATHS[table_format]}", b"{}")
    write_file(f"{table_root}/data/day=1/part.parquet", encode_parquet(src=[1], dst=[2]))
    inner_suffixes = ["/data", "/data/day=1", "/data/day=*", "/**/*.parquet", "/data/day=1/part.parquet"]
    inner_suffixes += [""] * (table_format != "Delta")  # the root of a Delta table is a valid input
    outer_paths = ["warehouse", "warehouse/*/data/*/*.parquet", "*/edges/data"]
    for path in [*(table_root + suffix for suffix in inner_suffixes), *(f"{root}/{path}" for path in outer_paths)]:
        with pytest.raises(InputError, match=f"{re.escape(table_root)} is the root of an? {table_format} table"):
            read_graph(path)


def test_all_readers_reject_delta_table(tmp_path):
    write_file(f"{tmp_path}/table/{TABLE_LOG_PATHS['Delta']}", b"{}")
    write_file(f"{tmp_path}/table/day=1/part.parquet", encode_parquet(node=[1, 2]))
    partition = tmp_path / "table/day=1"
    (tmp_path / "link").symlink_to(partition)
    (tmp_path / "link.parquet").symlink_to(partition / "part.parquet")
    edges = pa.table({"src": [1, 2], "dst": [2, 3]})
    for path in (partition, tmp_path / "link", tmp_path / "link.parquet"):
        with pytest.raises(InputError, match="Delta table"):
            read_graph(edges, nodes=path)
        with pytest.raises(InputError, match="Delta table"):
            distfactor.hitting_times(edges, seeds_file=path)
        with pytest.raises(InputError, match="Delta table"):
            distfactor.read_table(path)


def test_read_graph_accepts_unrelated_metadata_directory(root):
    write_file(f"{root}/metadata/schema.json", b"{}")
    write_file(f"{root}/other/{TABLE_LOG_PATHS['Delta']}", b"{}")
    write_file(f"{root}/data/part.parquet", encode_parquet(src=[1], dst=[2]))
    assert read_graph(f"{root}/data").edges == read_graph(f"{root}/*/*.parquet").edges == 1


ROTATED_LOG_NAMES = ["edges.log", "edges.log.1", "edges.log.2"]
TEMPORARY_NAMES = ["e.csv~", "e.csv._COPYING_", "e.csv.tmp", "e.csv.bak", "e.csv.part"]


@pytest.mark.parametrize(
    ("pattern", "read_names", "skipped_names"),
    [
        ("edges.log*", ROTATED_LOG_NAMES, ["edges.log.1._COPYING_"]),
        ("", ROTATED_LOG_NAMES, ["job.log"]),
        ("*.log", ["a.log", "b.log"], []),
        ("edges-*", ["edges-a.csv", "edges-b.log"], ["edges-a.csv.crc"]),
        ("", ["e.csv", "0.part"], TEMPORARY_NAMES[:3]),
        ("e.csv*", ["e.csv"], TEMPORARY_NAMES[2:]),
        ("*", ["e.csv"], ["_SUCCESS", "README.md", "job.log", "e.csv~"]),
        ("*.csv", ["e.csv"], ["_labels.csv", "._e.csv"]),
        ("*.csv~", ["e.csv~"], []),
        ("_e*.csv", ["_e1.csv", "_e2.csv"], []),
        ("_staged/*.csv", ["_staged/e.csv"], []),
        ("", ["day=1/e.csv"], ["day=1/.e=1.csv", "old.bak/f.csv"]),
    ],
    ids=str,
)
def test_file_selection_reads_requested_files_and_logs_skipped_files(root, caplog, pattern, read_names, skipped_names):
    for index, name in enumerate([*read_names, *skipped_names]):
        write_file(f"{root}/input/{name}", f"src,dst\n{index},100\n".encode())
    with caplog.at_level(logging.INFO, "distfactor"):
        graph = read_graph(f"{root}/input/{pattern}", kind="directed")
    assert set(read_entries(graph)) == {(index, 100) for index in range(len(read_names))}
    messages = [record.getMessage() for record in caplog.records if record.getMessage().startswith("Skipped")]
    assert len(messages) == bool(skipped_names)
    assert all(name.rpartition("/")[2] in messages[0] for name in skipped_names)


def test_symlink_to_selected_partition_does_not_double_weights(tmp_path):
    write_file(f"{tmp_path}/day=1/e.csv", b"src,dst,weight\n1,2,3\n")
    (tmp_path / "latest").symlink_to(tmp_path / "day=1")
    (tmp_path / "latest.csv").symlink_to(tmp_path / "day=1/e.csv")
    assert read_entries(read_graph(tmp_path, kind="directed")) == {(1, 2): 3}
    assert read_entries(read_graph(tmp_path / "latest", kind="directed")) == {(1, 2): 3}


def test_read_graph_rejects_file_with_compressed_copy(tmp_path):
    for name in ("e.csv", "e.csv.gz"):
        with fsspec.open(tmp_path / name, "wt", compression="infer") as stream:
            stream.write("src,dst,weight\n1,2,3\n")
    with pytest.raises(InputError, match=r"both e\.csv and e\.csv\.gz"):
        read_graph(tmp_path)


def test_zero_byte_hive_bucket_is_read_as_empty_file(root):
    write_file(f"{root}/day=1/000000_0")
    write_file(f"{root}/day=1/000001_0", encode_parquet(src=[1, 2], dst=[2, 3], score=[0.5, 2.0]))
    assert read_graph(root, weight=False, filters=["day=1"]).edges == 2
    assert distfactor.read_table(root, columns=["score"]).names == ["score"]
