"""Filters select exactly the matching rows, and ambiguous filters are rejected."""

import datetime
import operator

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distfactor import InputError, read_graph

DAYS = [datetime.date(2027, 1, day) for day in (1, 2, 3, 9, 10, 11)]
OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
OPERATORS |= {"!=": operator.ne, "<>": operator.ne}
DATE_FORMATS = {"padded": "{0:%Y-%m-%d}", "unpadded": "{0.year}-{0.month}-{0.day}", "compact": "{0:%Y%m%d}"}


def write_edges(path, sources, **columns):
    """Write a Parquet file with one edge for each of `sources`, and with the additional `columns`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"src": list(sources), "dst": [100 + source for source in sources], **columns}), path)


def write_day_values(directory, storage, values):
    """Write an edge from each source `index` with `day=values[index]`. `storage` is "partition" or "column"."""
    if storage == "partition":
        for index, value in enumerate(values):
            write_edges(directory / f"day={value}/part.parquet", [index])
    else:
        write_edges(directory / "part.parquet", range(len(values)), day=values)


def read_source_ids(path, *filters):
    """Return the sorted source ids of the edges at `path` that pass `filters`."""
    graph = read_graph(path, kind="bipartite", filters=filters)
    return sorted(graph.rows.table().read_rows(0, graph.shape[0])["node"].to_pylist())


@pytest.mark.parametrize("storage", ["partition", "column"])
@pytest.mark.parametrize("stored_format", DATE_FORMATS)
def test_dates_compare_as_dates_in_any_year_first_format(tmp_path, storage, stored_format):
    write_day_values(tmp_path, storage, [DATE_FORMATS[stored_format].format(day) for day in DAYS])
    for literal_format in DATE_FORMATS.values():
        for symbol, compare in OPERATORS.items():
            expected = [index for index, day in enumerate(DAYS) if compare(day, DAYS[2])]
            assert read_source_ids(tmp_path, f"day{symbol}{literal_format.format(DAYS[2])}") == expected


@pytest.mark.parametrize("storage", ["partition", "column"])
@pytest.mark.parametrize(
    "condition",
    [
        "day>=2027-01-03 and day<2027-01-10",
        "day>=2027-01-10 OR day=2027-01-01",
        "day>=2027-01-03 && day<2027-01-10",
        "day>=2027-01-03,day<2027-01-10",
        "day in 2027-01-03 or day=2027-01-01",
        "day=>2027-01-03",
        "day>=03/01/2027",
        "day!=03/01/2027",
        "day<2027-13-01",
        "day<yesterday",
        "day>=DATE '2027-01-03'",
        "day>='2027-01-03",
        "day!=2027-01-0*",
        "day!=2027-01-02,2027-01-03",
        "day not in 2027-01-02..2027-01-09",
        "day not in 2027-01-02 2027-01-09",
        "day<=2027-01",
        "day>=2027-01-03T12:00",
        ("day", "!=", None),
        ("day", "!=", ["2027-01-03"]),
    ],
    ids=str,
)
def test_ambiguous_date_filter_is_rejected(tmp_path, storage, condition):
    write_day_values(tmp_path, storage, list(map(str, DAYS)))
    with pytest.raises(InputError, match=r"Cannot (read the filter|compare)"):
        read_graph(tmp_path, filters=[condition])


@pytest.mark.parametrize("storage", ["partition", "column"])
@pytest.mark.parametrize(
    ("values", "condition", "expected"),
    [
        (["5", "10", "15"], "day<10", [0]),
        (["5", "10", "15"], "day>=1O", None),
        (["5", "10", "unknown"], "day>=10", None),
        (["2027010223", "2027010300", "2027010305"], "day>=20270103", [1, 2]),
        (["2027010223", "2027010300", "2027010305"], "day<=20270103", None),
        (["2027-01-02", "2027-01-03", "latest"], "day>=2027-01-03", None),
        (["2027-01-02", "2027-01-03", "latest"], "day!=20270103", [0, 2]),
        (["02-01-2027", "31-12-2026"], "day>=01-01-2027", None),
        (["02-01-2027", "31-12-2026"], "day!=2-1-2027", [1]),
        (["2027-01-02T23:30-02:00", "2027-01-02T23:30Z"], "day>=2027-01-03", [0]),
        (["2026-12-31", "2027-01-01"], "day>=2027", [1]),
        (["v9", "v10"], "day>=v9", None),
        (["Jan", "Feb", "Mar"], "day>=Feb", None),
        (["0a", "7f", "80", "c1"], "day<80", [0, 1]),
        (["de", "en", "fr"], "day>=en", [1, 2]),
        (["de", "en", "fr"], "day!=en or de", None),
        (["de", "en", "fr"], "day NOT IN ('en', 'de')", [2]),
        (["a,b", "a", "b"], "day in 'a,b', b", [0, 2]),
        (["war and peace", "emma"], "day=war and peace", [0]),
        (["war and peace", "emma"], "day!='war and peace'", [1]),
    ],
    ids=str,
)
def test_strings_compare_as_numbers_dates_or_text(tmp_path, storage, values, condition, expected):
    write_day_values(tmp_path, storage, values)
    if expected is None:
        with pytest.raises(InputError, match=r"Cannot (read the filter|compare)"):
            read_graph(tmp_path, filters=[condition])
    else:
        assert read_source_ids(tmp_path, condition) == expected


def test_boolean_partition_matches_python_boolean(tmp_path):
    write_day_values(tmp_path, "partition", ["true", "false"])
    assert read_source_ids(tmp_path, ("day", "!=", True)) == [1]


@pytest.mark.parametrize("suffix", ["", "/all.parquet", "/*.parquet"])
@pytest.mark.parametrize("parent", ["2027-01-01", "2027-01-12"])
def test_column_takes_precedence_over_parent_directory(tmp_path, parent, suffix):
    write_edges(tmp_path / f"day={parent}/all.parquet", range(6), day=list(map(str, DAYS)))
    assert read_source_ids(f"{tmp_path}/day={parent}{suffix}", "day>=2027-01-10") == [4, 5]


def test_partition_value_that_conflicts_with_stored_column_is_rejected(tmp_path):
    write_edges(tmp_path / "day=2027-01-12/all.parquet", range(6), day=DAYS)
    with pytest.raises(InputError, match=r"ambiguous.*2027-01-01"):
        read_graph(tmp_path, filters=["day>=2027-01-10"])


def test_excluded_partition_is_not_opened_when_key_is_also_a_column(tmp_path):
    for index, day in enumerate(DAYS):
        write_edges(tmp_path / f"day={day}/part.parquet", [index], day=[day])
    (tmp_path / f"day={DAYS[0]}/part.parquet").write_bytes(b"truncated")
    assert read_source_ids(tmp_path, "day>2027-1-9") == [4, 5]


def test_file_outside_the_partitions_is_filtered_by_its_column(tmp_path):
    write_day_values(tmp_path, "partition", ["2027-01-01", "2027-01-02"])
    write_edges(tmp_path / "late.parquet", [7, 8], day=DAYS[:2])
    assert read_source_ids(tmp_path, "day>=2027-01-02") == [1, 8]
    write_edges(tmp_path / "late.parquet", [7, 8])
    with pytest.raises(InputError, match=r"late\.parquet has no column 'day'"):
        read_graph(tmp_path, filters=["day>=2027-01-02"])


@pytest.mark.parametrize(("unit", "zone"), [("us", "UTC"), ("ns", "UTC"), ("ms", "America/New_York")])
def test_zoned_timestamps_agree_with_duckdb(tmp_path, unit, zone):
    start = datetime.datetime(2027, 1, 1, tzinfo=datetime.UTC)
    times = pa.array([start + datetime.timedelta(hours=3 * step) for step in range(24)], pa.timestamp(unit, zone))
    path = tmp_path / "part.parquet"
    write_edges(path, range(24), ts=times)
    with duckdb.connect() as connection:
        connection.execute(f"set timezone = '{zone}'")
        for condition in [
            "ts >= '2027-01-02'",
            "ts <= '2027-1-2'",
            "ts < '2027-01-02 06:00:00.5'",
            "ts > '2027-01-02T06:00:00+03:00'",
            "ts <> '2027-01-02T06:00:00Z'",
            "ts in ('2027-01-02 03:00:00+00', '2027-01-01 21:00:00+00')",
        ]:
            expected = connection.sql(f"select src from '{path}' where {condition} order by src").fetchall()
            assert read_source_ids(path, condition) == [source for (source,) in expected]
    assert read_source_ids(path, ("ts", "<", start + datetime.timedelta(hours=4))) == [0, 1]
    for condition in ["ts = 2027-01-02", "ts != 2027-01-02", ("ts", ">", 1_000_000)]:
        with pytest.raises(InputError, match="Cannot compare"):
            read_graph(path, filters=[condition])


def test_dates_and_integers_are_not_cast_to_each_other(tmp_path):
    write_edges(tmp_path / "part.parquet", range(6), day=DAYS, number=pa.array(range(20270101, 20270107), pa.int32()))
    assert read_source_ids(tmp_path, ("day", "<=", 20270102)) == [0, 1]
    with pytest.raises(InputError, match="Cannot compare"):
        read_graph(tmp_path, filters=[("number", ">=", DAYS[2])])


def test_string_view_columns_are_filtered(tmp_path):
    columns = {"src": ["7", "007", "8"], "dst": ["a", "b", "c"], "lang": ["en", "en", None]}
    table = pa.table({name: pa.array(values, pa.string_view()) for name, values in columns.items()})
    pq.write_table(table, tmp_path / "e.pq")
    assert read_source_ids(tmp_path, "src in 7,8") == ["7", "8"]
    assert read_source_ids(tmp_path, "lang != de", "dst > a") == ["007"]
