"""Decay by age and weights by type of event, compared with pandas."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner

import distfactor
from distfactor import InputError, read_graph
from distfactor.cli import cli
from tests.support import read_entries

AS_OF = "2024-03-10"
WEIGHTS = {"view": 1, "cart": 2.5, "buy": 5}
DECAY = {"time": "ts", "half_life": "36h", "as_of": AS_OF}


@pytest.fixture
def events(rng):
    """Events from nine days before `AS_OF` to the end of that day, with duplicates in both directions."""
    count = 600
    seconds = pd.to_timedelta(rng.integers(-9 * 86400, 86400, count), "s")
    return pd.DataFrame(
        {
            "src": rng.integers(15, size=count),
            "dst": rng.integers(15, size=count),
            "ts": pd.Timestamp(AS_OF, tz="UTC") + seconds,
            "action": rng.choice(list(WEIGHTS), count),
            "price": rng.uniform(1, 9, count),
        }
    )


def compute_decay(times):
    return 0.5 ** ((pd.Timestamp(AS_OF, tz="UTC") - times) / pd.Timedelta(hours=36))


def assert_weights(graph, events, weights, aggregation="sum"):
    """Assert that the entries of `graph` are the row `weights` of `events`, aggregated by pandas."""
    rows = events.assign(weight=weights)
    if graph.kind == "undirected":
        rows = pd.concat([rows, rows[rows["src"] != rows["dst"]].rename(columns={"src": "dst", "dst": "src"})])
    expected = rows.groupby(["src", "dst"])["weight"].agg(aggregation).to_dict()
    assert read_entries(graph) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize(("kind", "repeats"), [("undirected", None), ("directed", "max"), ("bipartite", None)])
def test_weight_is_product_of_column_event_weight_and_decay(events, tmp_path, request, kind, repeats):
    if kind == "directed":
        request.getfixturevalue("client")
    events.to_parquet(tmp_path / "events.parquet")
    options = {"kind": kind, "repeats": repeats, "weight": "price", "event": "action", "event_weights": WEIGHTS}
    graph = read_graph(tmp_path / "events.parquet", **options, **DECAY)
    weights = events["price"] * events["action"].map(WEIGHTS) * compute_decay(events["ts"])
    assert_weights(graph, events, weights, repeats or "sum")


TIME_ENCODINGS = {
    "no zone": (lambda times: times.dt.tz_localize(None), None),
    "another zone": (lambda times: times.dt.tz_convert("Asia/Kolkata").dt.as_unit("ns"), None),
    "text with offset": (lambda times: times.dt.tz_convert("America/Lima").map(pd.Timestamp.isoformat), None),
    "text without zone": (lambda times: times.dt.strftime("%Y-%m-%d %H:%M:%S"), None),
    "text with slashes": (lambda times: times.dt.strftime("%Y/%m/%d %H:%M:%S"), None),
    "milliseconds": (lambda times: times.dt.as_unit("ms").astype("int64"), "ms"),
    "float seconds": (lambda times: times.dt.as_unit("s").astype("int64") * 1.0, "s"),
}


@pytest.mark.parametrize("encoding", TIME_ENCODINGS)
@pytest.mark.parametrize("is_text_file", [False, True])
def test_time_encodings_give_same_weights(events, tmp_path, encoding, is_text_file):
    encode_times, time_unit = TIME_ENCODINGS[encoding]
    edges = events[["src", "dst"]].assign(ts=encode_times(events["ts"]))
    if is_text_file:
        edges.to_csv(tmp_path / "events.csv", index=False)
    graph = read_graph(tmp_path / "events.csv" if is_text_file else edges, time_unit=time_unit, **DECAY)
    assert_weights(graph, events, compute_decay(events["ts"]))


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("day_format", ["%Y-%m-%d", "%Y%m%d"])
def test_time_and_event_may_be_partition_keys(events, tmp_path, suffix, day_format):
    events = events[events["ts"] > "2024-03-08"]
    for (day, action), rows in events.groupby([events["ts"].dt.strftime(day_format), "action"]):
        directory = tmp_path / f"ts={day}/action={action}"
        directory.mkdir(parents=True)
        getattr(rows[["src", "dst"]], f"to_{suffix}")(directory / f"part.{suffix}", index=False)
    graph = read_graph(tmp_path, event="action", event_weights=WEIGHTS, **DECAY)
    assert_weights(graph, events, events["action"].map(WEIGHTS) * compute_decay(events["ts"].dt.floor("D")))


def test_date_column_and_integer_event_codes():
    edges = pa.table(
        {"src": [1, 2], "dst": [2, 3], "day": [datetime.date(2024, 3, day) for day in (8, 10)], "code": [7, 8]}
    )
    options = {"time": "DAY", "half_life": datetime.timedelta(days=1), "as_of": datetime.date(2024, 3, 10)}
    graph = read_graph(edges, kind="directed", event="code", event_weights={7: 8, 8: 3}, **options)
    assert read_entries(graph) == {(1, 2): 2, (2, 3): 3}


def test_command_line_options_are_recorded_for_transform(events, tmp_path):
    events.to_parquet(tmp_path / "events.parquet")
    options = f"--time ts --half-life 36h --as-of {AS_OF} --event action --event-weights view=1,cart=2.5,buy=5"
    arguments = ["ingest", str(tmp_path / "events.parquet"), "-o", str(tmp_path / "store"), "--kind", "bipartite"]
    result = CliRunner().invoke(cli, [*arguments, *options.split()])
    assert result.exit_code == 0, result.output
    graph = read_graph(tmp_path / "store")
    assert_weights(graph, events, events["action"].map(WEIGHTS) * compute_decay(events["ts"]))
    factors = distfactor.vsp(graph, 2)
    np.testing.assert_allclose(
        factors.transform(events).compute().select_dtypes(float),
        factors.transform(graph).compute().select_dtypes(float),
    )


@pytest.mark.parametrize(
    ("column", "value", "message", "advised_filter"),
    [
        ("ts", None, "null times in column 'ts'", "ts>=1970-01-01"),
        ("ts", pd.Timestamp("2024-03-11", tz="UTC"), "after 2024-03-10.*'ts<2024-03-11'", "ts<2024-03-11"),
        ("action", "refund", "without a weight.*'refund'.*'action in buy,cart,view'", "action in buy,cart,view"),
        ("action", None, "without a weight in column 'action': null", "action in buy,cart,view"),
    ],
)
def test_invalid_event_is_rejected_and_advised_filter_drops_it(
    events, tmp_path, column, value, message, advised_filter
):
    events.loc[0, column] = value
    events.to_parquet(tmp_path / "events.parquet")
    options = {"event": "action", "event_weights": WEIGHTS, **DECAY}
    with pytest.raises(InputError, match=message):
        read_graph(tmp_path / "events.parquet", **options)
    graph = read_graph(tmp_path / "events.parquet", filters=[advised_filter], **options)
    assert_weights(graph, events[1:], (events["action"].map(WEIGHTS) * compute_decay(events["ts"]))[1:])


@pytest.mark.parametrize("times", [[1709900000, 1709900001], [2024030801, 2024030802], [1.5, 2.5], ["03/01/2024"] * 2])
def test_ambiguous_times_are_rejected(times):
    with pytest.raises(InputError, match="--time-unit"):
        read_graph(pa.table({"src": [1, 2], "dst": [2, 3], "ts": times}), **DECAY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"half_life": "7d"}, "half_life requires time"),
        ({"time": "ts"}, "time requires half_life"),
        ({"event": "action"}, "event requires event_weights"),
        ({"time": "ts", "half_life": 7}, "positive duration"),
        ({"time": "ts", "half_life": "0d"}, "positive duration"),
        ({"time": "ts", "half_life": "3m"}, "positive duration"),
        (DECAY | {"as_of": "yesterday"}, "as_of must be a date"),
        (DECAY | {"time": "when"}, "no column 'when'"),
        ({"event": "action", "event_weights": "view,buy"}, "one finite number"),
        ({"event": "action", "event_weights": "view=1,view=2"}, "one finite number"),
        ({"event": "action", "event_weights": {"view": np.nan}}, "one finite number"),
        ({"event": "price", "event_weights": WEIGHTS}, "event types must be"),
    ],
)
def test_invalid_options_are_rejected(events, options, message):
    with pytest.raises(InputError, match=message):
        read_graph(events, **options)


def test_column_positions_count_the_time_column():
    table = pd.DataFrame({"ts": pd.to_datetime(["2024-03-01"]), "a": ["ann"], "b": ["bob"], "c": ["cy"]})
    graph = read_graph(table, source="2", target="3", kind="directed", time="ts", half_life="7d", as_of="2024-03-02")
    assert list(read_entries(graph)) == [("ann", "bob")]
