"""Tests that a job rejects a missing, empty or undersized day, and files that no completion marker covers."""

import datetime
import os

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distfactor.errors import InputError, MissingInputError
from distfactor.pipeline.job_file.inputs import resolve_input
from tests.pipeline.support import get_date

ROWS_PER_DAY = 200
DAY_OFFSETS = range(-7, 0)
# Three equivalent `[input]` tables for the last seven days.
WINDOW_TEMPLATES = [
    "path = '{root}/day={{date-7..date-1}}'",
    "path = '{root}'\nfilters = ['day in {{date-7..date-1}}']",
    "path = '{root}'\nfilters = ['day >= {{date-7}}', 'day < {{date}}']",
]


def make_edges(day_offset, row_count=ROWS_PER_DAY):
    """Return `row_count` edges for `day_offset`, with no duplicates within a day or between days."""
    return pd.DataFrame({"src": np.arange(row_count), "dst": np.full(row_count, 1000 + day_offset)})


def write_day_partition(root, day_offset, row_count=ROWS_PER_DAY, filename="part.parquet"):
    """Write `row_count` edges to the Hive partition under `root` for `day_offset`."""
    with fsspec.open(f"{root}/day={get_date(day_offset)}/{filename}", "wb", compression="infer") as stream:
        edges = make_edges(day_offset, row_count)
        if filename.endswith(".parquet"):
            edges.to_parquet(stream)
        else:
            stream.write(edges.to_csv(index=False).encode())


def count_edges(nightly_job, input_keys):
    """Load the graph that the `[input]` table `input_keys` selects on day 0, and return its edge count."""
    job = nightly_job.write_job_file(input_keys=input_keys).read_job(0)
    return resolve_input(job).load_graph().edges


@pytest.mark.parametrize("template", WINDOW_TEMPLATES)
@pytest.mark.parametrize("filename", ["part.parquet", "part.csv", "part.csv.gz"])
def test_empty_or_undersized_day_is_rejected(nightly_job, template, filename):
    root = nightly_job.directory / "days"
    input_keys = template.format(root=root)
    for offset in DAY_OFFSETS:
        write_day_partition(root, offset, filename=filename)
    for offset, row_count, expected_message in [(-7, 0, "No data"), (-1, 0, "No data"), (-3, 1, "Too few rows")]:
        write_day_partition(root, offset, row_count, filename)
        with pytest.raises(MissingInputError, match=f"{expected_message} for 1 of 7 days.*{get_date(offset)}"):
            nightly_job.write_job_file(input_keys=input_keys).run_day(0)
        write_day_partition(root, offset, filename=filename)
    assert not nightly_job.list_output_names()
    write_day_partition(root, -3, ROWS_PER_DAY // 4, filename)
    assert count_edges(nightly_job, input_keys) == 6 * ROWS_PER_DAY + ROWS_PER_DAY // 4


def test_empty_day_on_s3_is_rejected(nightly_job, s3):
    for offset in DAY_OFFSETS:
        write_day_partition(s3, offset, 0 if offset == -2 else ROWS_PER_DAY)
    with pytest.raises(MissingInputError, match=f"1 of 7 days.*{get_date(-2)}"):
        count_edges(nightly_job, WINDOW_TEMPLATES[0].format(root=s3))


def test_undersized_day_can_be_accepted_or_filtered_out(nightly_job):
    root = nightly_job.directory / "days"
    for offset in DAY_OFFSETS:
        write_day_partition(root, offset, 1 if offset == -3 else ROWS_PER_DAY)
    input_keys = WINDOW_TEMPLATES[0].format(root=root)
    assert count_edges(nightly_job, f"{input_keys}\nmin_day_ratio = 0.001") == 6 * ROWS_PER_DAY + 1
    assert count_edges(nightly_job, f"{input_keys}\nfilters = ['day != {get_date(-3)}']") == 6 * ROWS_PER_DAY
    with pytest.raises(InputError, match=r"input\.min_day_ratio: min_day_ratio must be between 0 and 1"):
        count_edges(nightly_job, f"{input_keys}\nmin_day_ratio = 10")


def test_window_without_lower_bound_compares_last_day_with_earlier_days(nightly_job):
    input_keys = "path = 'days'\nfilters = ['day < {date}']"
    for offset, row_count in [(-5, 1), (-4, ROWS_PER_DAY), (-2, ROWS_PER_DAY), (-1, 1)]:
        write_day_partition(nightly_job.directory / "days", offset, row_count)
    with pytest.raises(MissingInputError, match=f"Too few rows.*{get_date(-1)} has 1"):
        count_edges(nightly_job, input_keys)
    write_day_partition(nightly_job.directory / "days", -1)
    assert count_edges(nightly_job, input_keys) == 3 * ROWS_PER_DAY + 1


def test_month_partitions_and_times_of_day_are_accepted(nightly_job):
    for month, row_count in [(1, ROWS_PER_DAY), (2, 5)]:
        directory = nightly_job.directory / f"months/month=2024-0{month}"
        directory.mkdir(parents=True)
        make_edges(month, row_count).to_parquet(directory / "part.parquet")
    assert count_edges(nightly_job, "path = 'months'\nfilters = ['month >= {date-40:%Y-%m}']") == ROWS_PER_DAY + 5
    (nightly_job.directory / "months/month=2024-02/part.parquet").unlink()
    assert count_edges(nightly_job, "path = 'months'\nfilters = ['month < {date:%Y-%m}']") == ROWS_PER_DAY
    times = pd.date_range(get_date(-5), periods=24 * 6, freq="h", tz="UTC")
    make_edges(0, len(times)).assign(time=times).to_parquet(nightly_job.directory / "all.parquet")
    filters = "'time >= {date-3}T23:00', 'time < {date}T23:00'"
    assert count_edges(nightly_job, f"path = 'all.parquet'\nfilters = [{filters}]") == 3 * 24


def test_day_sizes_are_checked_on_cluster(nightly_job, client):
    for offset in DAY_OFFSETS:
        write_day_partition(nightly_job.directory / "days", offset, 1 if offset == -2 else ROWS_PER_DAY, "part.csv")
    with pytest.raises(MissingInputError, match=f"{get_date(-2)} has 1"):
        count_edges(nightly_job, WINDOW_TEMPLATES[0].format(root="days"))
    make_edges(0).assign(time=get_date(-1)).to_parquet(nightly_job.directory / "all.parquet")
    with pytest.raises(MissingInputError, match=f"1 of 2 days.*time={get_date(-2)}"):
        count_edges(nightly_job, "path = 'all.parquet'\nfilters = ['time >= {date-2}']")


def test_current_day_may_be_partial(nightly_job):
    root = nightly_job.directory / "days"
    for offset in range(-3, 1):
        write_day_partition(root, offset, ROWS_PER_DAY if offset else 1)
    assert count_edges(nightly_job, f"path = '{root}/day={{date-3..date}}'") == 3 * ROWS_PER_DAY + 1


def test_day_without_filtered_partition_is_rejected(nightly_job):
    root = nightly_job.directory / "days"
    for offset in DAY_OFFSETS:
        write_day_partition(root, offset, filename=f"lang={'de' if offset == -2 else 'en'}/part.parquet")
    with pytest.raises(MissingInputError, match=f"1 of 7 days.*{get_date(-2)}"):
        count_edges(nightly_job, WINDOW_TEMPLATES[0].format(root=root) + "\nfilters = ['lang = en']")


@pytest.mark.parametrize(
    ("encode_time", "filters"),
    [
        (datetime.datetime.date, "'time >= {date-7}', 'time < {date}'"),
        (datetime.datetime.date, "'time in {date-7..date-1}'"),
        (lambda time: time, "'time >= {date-7}', 'time < {date}'"),
        (datetime.datetime.isoformat, "'time >= {date-7}', 'time < {date}'"),
        (lambda time: int(f"{time:%Y%m%d}"), "'time > {date-8:%Y%m%d}', 'time <= {date-1:%Y%m%d}'"),
    ],
    ids=["date", "date-in", "timestamp", "string", "integer"],
)
def test_missing_or_undersized_day_in_date_column_is_rejected(nightly_job, encode_time, filters):
    def write_edges(row_counts):
        """Write `all.parquet`, with `row_counts[offset]` edges for each day, or by default `ROWS_PER_DAY`."""
        tables = []
        for offset in range(-9, 2):
            edges = make_edges(offset, row_counts.get(offset, ROWS_PER_DAY))
            midnight = datetime.datetime.combine(get_date(offset), datetime.time(), datetime.UTC)
            times = [encode_time(midnight + datetime.timedelta(minutes=7 * row)) for row in range(len(edges))]
            if times:
                tables.append(pa.Table.from_pandas(edges).append_column("time", pa.array(times)))
        pq.write_table(pa.concat_tables(tables), nightly_job.directory / "all.parquet", row_group_size=500)

    input_keys = f"path = 'all.parquet'\nfilters = [{filters}]"
    for offset, row_count, expected_message in [(-7, 0, "No data"), (-1, 0, "No data"), (-4, 1, "Too few rows")]:
        write_edges({offset: row_count})
        with pytest.raises(
            MissingInputError, match=rf"{expected_message} for 1 of 7 days.*time={get_date(offset):%Y-?%m-?%d}"
        ):
            count_edges(nightly_job, input_keys)
    write_edges({-8: 0, 0: 0})
    assert count_edges(nightly_job, input_keys) == 7 * ROWS_PER_DAY
    write_edges({-4: 0})
    assert count_edges(nightly_job, f"{input_keys}\nmin_day_ratio = 0") == 6 * ROWS_PER_DAY


@pytest.mark.parametrize("store", ["local", "s3"])
def test_root_marker_covers_table_partitions(nightly_job, request, store):
    root = f"{nightly_job.directory if store == 'local' else request.getfixturevalue('s3')}/days"
    for offset in DAY_OFFSETS:
        write_day_partition(root, offset)
    input_tables = [template.format(root=root) for template in WINDOW_TEMPLATES]
    input_tables.append(f"path = '{root}/day={{date-1}}/*.parquet'")
    jobs = [nightly_job.write_job_file(input_keys=f"{keys}\nmarker = '_SUCCESS'").read_job(0) for keys in input_tables]
    filesystem = fsspec.core.url_to_fs(root)[0]
    filesystem.touch(f"{root.rpartition('/')[0]}/_SUCCESS")  # a marker above the table's root, which must be ignored
    for job in jobs:
        with pytest.raises(MissingInputError, match="has no _SUCCESS"):
            resolve_input(job)
    filesystem.touch(f"{root}/_SUCCESS")
    assert [resolve_input(job).record["files"] for job in jobs] == [7, 7, 7, 1]


def test_root_marker_does_not_cover_later_write(nightly_job):
    root = nightly_job.directory / "days"
    for offset in DAY_OFFSETS:
        write_day_partition(root, offset)
    job = nightly_job.write_job_file(
        input_keys=WINDOW_TEMPLATES[0].format(root=root) + "\nmarker = '_SUCCESS'"
    ).read_job(0)
    marker_file = root / "_SUCCESS"
    marker_file.touch()
    os.utime(marker_file, (0, marker_file.stat().st_mtime - 3600))
    with pytest.raises(MissingInputError, match="_SUCCESS is older than"):
        resolve_input(job)
    marker_file.touch()
    for offset in DAY_OFFSETS[:-1]:
        (root / f"day={get_date(offset)}/_SUCCESS").touch()
    with pytest.raises(MissingInputError, match=f"{get_date(-1)} has no _SUCCESS"):
        resolve_input(job)
