"""Input from directories, globs, Hive partitions, filters and object stores."""

import datetime

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distfactor
from distfactor import InputError, read_graph
from tests.graph.expected import build_expected_entries, build_table, write_parts
from tests.support import read_entries

ROWS = [
    {
        "src": index,
        "dst": index + 1,
        "day": f"2027-01-0{1 + index % 3}",
        "hour": 5 * (index % 4),
        "lang": ("en", "d/e")[index % 2],
        "age": index / 2,
        "seen": datetime.date(2027, 2, 1 + index),
        "site": ("a", "b", None)[index // 8],
    }
    for index in range(24)
]


@pytest.fixture(scope="module")
def hive_dataset(tmp_path_factory):
    """A Parquet dataset of `ROWS`, partitioned by day, hour and language."""
    directory = tmp_path_factory.mktemp("dataset")
    pq.write_to_dataset(pa.Table.from_pylist(ROWS), directory, ["day", "hour", "lang"])
    return directory


@pytest.mark.parametrize(
    ("filters", "predicate"),
    [
        ([], lambda row: True),
        (["day>=2027-01-02"], lambda row: row["day"] >= "2027-01-02"),
        ([("day", "=", datetime.date(2027, 1, 3))], lambda row: row["day"] == "2027-01-03"),
        (["hour < 10"], lambda row: row["hour"] < 10),
        (["hour in 5,15", "day != '2027-01-01'"], lambda row: row["hour"] in (5, 15) and row["day"] != "2027-01-01"),
        ("lang=d/e", lambda row: row["lang"] == "d/e"),
        ([("lang", "not in", "en")], lambda row: row["lang"] != "en"),
        (["age>3.5", "hour=0"], lambda row: row["age"] > 3.5 and row["hour"] == 0),
        (["seen<2027-02-05"], lambda row: row["seen"].day < 5),
        (["site not in ('a')"], lambda row: row["site"] == "b"),
    ],
)
def test_filters_select_matching_partitions_and_rows(hive_dataset, filters, predicate):
    expected = build_expected_entries([(row["src"], row["dst"]) for row in ROWS if predicate(row)])
    assert read_entries(read_graph(hive_dataset, filters=filters)) == expected


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("day=1999-01-01", "No partition"),
        ("colour=red", "no column 'colour'. Its columns are: src, dst"),
        ("age>old", "Cannot compare"),
        ("age>99", "empty"),
        ("day", "Cannot read the filter"),
    ],
)
def test_invalid_filter_raises_input_error(hive_dataset, condition, message):
    with pytest.raises(InputError, match=message):
        read_graph(hive_dataset, filters=[condition])


@pytest.mark.parametrize(
    "pattern", ["day=2027-01-01", "day=*-01/*/*/*.parquet", "day=2027-01-0[1]", "*01/**/*.parquet"]
)
def test_glob_selects_matching_partitions(hive_dataset, pattern):
    expected = build_expected_entries([(row["src"], row["dst"]) for row in ROWS[::3]])
    assert read_entries(read_graph(hive_dataset / pattern)) == expected


def test_listing_handles_special_characters_and_symlinks(tmp_path):
    directory = write_parts(tmp_path / "_edges [v2] ü", build_table([(1, 2)]))
    (directory / "part-0.parquet").rename(directory / "000000_0")
    (directory / "README.md").write_text("About these edges")
    (directory / "directory-link").symlink_to(write_parts(tmp_path / "second", build_table([(2, 3)])))
    (directory / "file-link").symlink_to(write_parts(tmp_path / "third", build_table([(3, 4)])) / "part-0.parquet")
    (directory / "cycle").symlink_to(directory)
    (tmp_path / "alias").symlink_to(directory)
    for path in (directory, tmp_path / "alias"):
        assert read_entries(read_graph(path, repeats="sum")) == build_expected_entries([(1, 2), (2, 3), (3, 4)])
    (directory / "dangling").symlink_to(tmp_path / "missing")
    with pytest.raises(InputError, match="dangling is a broken link"):
        read_graph(directory)


def test_missing_weight_column_error_names_the_file(tmp_path):
    with pytest.raises(InputError, match=r"part-0\.parquet has no column 'weight'"):
        read_graph(write_parts(tmp_path, build_table([(1, 2)]), build_table([(2, 3, 1.5)])))


@pytest.mark.parametrize("truncated_length", [0, 3, 200, -1])
def test_truncated_parquet_error_names_the_file(tmp_path, truncated_length):
    file = write_parts(tmp_path, build_table([(1, 2)]), build_table([(2, 3)])) / "part-1.parquet"
    file.write_bytes(file.read_bytes()[:truncated_length])
    with pytest.raises(InputError, match=r"part-1\.parquet is truncated"):
        read_graph(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "input_path", "message"),
    [
        ("edges.csv", "edge.csv", "does not exist"),
        ("edges.csv", "*.tsv", "no data files"),
        ("edges/_SUCCESS", "edges", "no data files"),
        ("edges/_delta_log/0.json", "edges", "Delta table"),
        ("edges.dot.gz", "edges.dot.gz", "NetworkX or igraph"),
        ("edges.csv.zip", "edges.csv.zip", "Extract the archive"),
        ("edges.xlsx", "edges.xlsx", "CSV or Parquet"),
    ],
)
def test_missing_or_unsupported_input_raises_input_error(write_file, tmp_path, file_name, input_path, message):
    write_file("1,2\n", file_name)
    with pytest.raises(InputError, match=message):
        read_graph(tmp_path / input_path)


def test_s3_round_trips_edges_stores_and_results(s3):
    rows = [(f"n{index}", f"n{index * 7 % 50}") for index in range(100)]
    for day, day_rows in [(1, rows[:60]), (2, rows[60:]), (3, [("x", "y")])]:
        with fsspec.open(f"{s3}/edges/day={day}/part.parquet", "wb") as stream:
            pq.write_table(build_table(day_rows), stream)
    fsspec.filesystem("s3").pipe(f"{s3}/nodes.csv", b"id;name\nisolated;Ann\n")
    read_graph(f"{s3}/edges/", filters=["day<3"], nodes=f"{s3}/nodes.csv").save(f"{s3}/store")
    graph = read_graph(f"{s3}/store")
    assert read_entries(graph) == build_expected_entries(rows)
    distfactor.svd(graph, 2).save(f"{s3}/out")
    assert distfactor.load(f"{s3}/out").nodes.compute().dropna()["node"].tolist() == ["isolated"]
    with pytest.raises(InputError, match="does not exist"):
        read_graph(f"{s3}/missing")
