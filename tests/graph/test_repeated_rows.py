"""`add_edges` never sums the weights of a file's rows twice."""

import operator

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from hypothesis import given, settings
from hypothesis import strategies as st

from distfactor import InputError, add_edges, read_graph
from distfactor.io.filtering.disjointness import are_disjoint
from distfactor.io.filtering.filters import Filter
from tests.support import invoke_command, read_entries


def create_rows(*days):
    """Return an edge 1 → 2 of weight 10**day for each of `days`, so that the sum shows how often each was added."""
    return pa.table({"src": [1] * len(days), "dst": [2] * len(days), "weight": [10**day for day in days], "day": days})


def write_rows(path, *days):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(create_rows(*days), path)
    return path


def get_weight(graph):
    return read_entries(graph)[1, 2]


def test_rewritten_file_is_rejected_unless_its_rows_are_declared_new(tmp_path, write_file):
    store = tmp_path / "store"
    arguments = ["ingest", write_file("src,dst,weight\n1,2,1\n", "today.csv"), "-o", store, "--append"]
    assert invoke_command(*arguments).returncode == 0
    write_file("src,dst,weight\n1,2,10\n", "today.csv")
    result = invoke_command(*arguments)
    assert result.returncode == 2 and "has been rewritten" in result.stderr and "--assume-new" in result.stderr
    assert get_weight(read_graph(store)) == 1
    for _ in range(2):
        assert invoke_command(*arguments, "--assume-new").returncode == 0
        assert get_weight(read_graph(store)) == 11
    assert invoke_command(*arguments[:-1], "--assume-new").returncode == 2


@pytest.mark.parametrize(("options", "expected"), [({"weight": False}, 1), ({"repeats": "max"}, 100)])
def test_rewritten_file_is_added_if_weights_are_not_summed(tmp_path, options, expected):
    graph = read_graph(write_rows(tmp_path / "a.parquet", 1), **options)
    assert get_weight(add_edges(graph, write_rows(tmp_path / "a.parquet", 1, 2))) == expected


def test_linked_or_moved_file_is_recognized(tmp_path):
    path = write_rows(tmp_path / "edges/a.parquet", 1)
    graph = read_graph(path)
    (tmp_path / "link").symlink_to(path.parent)
    assert add_edges(graph, tmp_path / "link") is graph
    with pytest.raises(InputError, match="under another name"):
        add_edges(graph, path.rename(tmp_path / "b.parquet"))


@pytest.mark.parametrize("pattern", ["", "*.parquet"])
def test_overwritten_directory_is_rejected(tmp_path, pattern):
    old_path = write_rows(tmp_path / "part-a.parquet", 1)
    graph = read_graph(tmp_path)
    write_rows(tmp_path / "part-b.parquet", 1, 2)
    old_path.unlink()
    with pytest.raises(InputError, match="rewritten or removed"):
        add_edges(graph, tmp_path / pattern)


def test_new_files_beside_old_or_expired_ones_are_added(tmp_path):
    paths = [write_rows(tmp_path / f"{day}.parquet", day) for day in range(3)]
    graph = add_edges(read_graph(paths[0]), tmp_path / "1*")
    paths[0].unlink()
    assert get_weight(add_edges(graph, tmp_path / "2*")) == 111
    paths[1].unlink()
    assert get_weight(add_edges(graph, paths[2])) == 111


def test_file_is_added_again_only_with_disjoint_filters(tmp_path):
    path = write_rows(tmp_path / "a.parquet", 0, 1, 2)
    graph = read_graph(path, filters=["day <= 1"])
    for filters in (["day >= 1"], []):
        with pytest.raises(InputError, match="with other filters"):
            add_edges(graph, path, filters=filters)
    assert get_weight(add_edges(graph, write_rows(path, 0, 1, 2, 3), filters=["day > 1"])) == 1111


def test_files_whose_statistics_fail_the_filters_do_not_conflict(tmp_path):
    write_rows(tmp_path / "a.parquet", 0, 1)
    graph = read_graph(tmp_path)
    write_rows(tmp_path / "b.parquet", 2)
    assert get_weight(add_edges(graph, tmp_path, filters=["day >= 2"])) == 111


def test_table_is_appended_by_filter_until_it_is_compacted(tmp_path):
    write_deltalake(tmp_path, create_rows(0, 1))
    graph = read_graph(tmp_path)
    write_deltalake(tmp_path, create_rows(2), mode="append")
    assert get_weight(add_edges(graph, tmp_path, filters=["day >= 2"])) == 111
    DeltaTable(tmp_path).optimize.compact()
    with pytest.raises(InputError, match="rewritten or removed"):
        add_edges(graph, tmp_path, filters=["day >= 1"])


def test_other_columns_of_a_file_are_not_skipped(write_file):
    path = write_file("src,dst,cc\n1,2,3\n", "mail.csv")
    graph = add_edges(read_graph(path, kind="directed", weight=False), path, target="cc")
    assert set(read_entries(graph)) == {(1, 2), (1, 3)}


OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
OPERATORS["!="] = operator.ne
CONDITIONS = st.tuples(st.sampled_from(sorted(OPERATORS)), st.integers(8, 11))


@settings(max_examples=60)
@given(CONDITIONS, CONDITIONS)
def test_filters_are_disjoint_exactly_if_no_number_passes_both(left, right):
    values = [value / 2 for value in range(14, 25)]
    expected = not any(all(OPERATORS[symbol](value, bound) for symbol, bound in (left, right)) for value in values)
    assert are_disjoint([Filter("x", *left)], [Filter("x", *right)]) == expected


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("ts < 2024-03-02", "ts >= 2024-03-02", True),
        ("ts < 2024-03-02T06:00", "ts >= 2024-03-02", False),
        ("ts < 2024-03-02", "other >= 2024-03-02", False),
        ("lang in en,de", "lang not in de,en,fr", True),
        ("lang in en,de", "lang in de,fr", False),
        ("day == 2024-03-02", "day == yesterday", False),
    ],
)
def test_disjointness_of_dates_and_lists(left, right, expected):
    assert are_disjoint([Filter.parse(left)], [Filter.parse(right)]) == expected
