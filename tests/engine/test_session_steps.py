"""`Session.map_items`, and the channels over which the workers of a session send blocks."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import distributed
import numpy as np
import pytest

import distfactor
from distfactor.engine import Session, Tall, fold_tiles
from distfactor.engine.dask_backend.worker_plugin import find_plugin
from distfactor.engine.execution.block_store import BlockStore
from distfactor.engine.tile_store import ClusteredTiles
from distfactor.errors import ResourceError
from distfactor.runtime.partitioning import AxisPartition
from distfactor.storage.location import Location
from tests.engine.helpers import start_threaded_cluster

ROW_COUNT = 40


@pytest.fixture(scope="module")
def cluster():
    with start_threaded_cluster(3, threads_per_worker=1) as cluster:
        yield cluster


@pytest.fixture
def tiles():
    with distfactor.configure(bucket_rows=10):
        return distfactor.read_graph(np.ones((ROW_COUNT, ROW_COUNT))).rows.tiles


def sum_all_rows(session, tiles):
    """Return the sum of a column of ones, from a fold in which every worker needs the blocks of the others."""

    def add_block(state, tile_block, columns, block):
        return (0 if state is None else state) + np.full((tile_block.rows.size, 1), block.sum())

    ones = Tall.from_array(session, tiles.columns, np.ones((ROW_COUNT, 1)))
    return set(fold_tiles(tiles, add_block, [ones], width=1, dtype=float).to_array().ravel())


@pytest.mark.parametrize("item_count", [0, 1, 3, 8])
def test_map_items_returns_the_results_in_order(cluster, item_count):
    expected = [str(item) for item in range(item_count)]
    with Session(1) as session:
        assert session.map_items(str, range(item_count)) == expected
    with distributed.Client(cluster), Session(1) as session:
        assert session.map_items(str, range(item_count)) == expected


def test_map_items_raises_the_exception_of_an_item(cluster):
    with distributed.Client(cluster), Session(1) as session, pytest.raises(ValueError, match="'x'"):
        session.map_items(int, ["1", "2", "x"])


def test_session_recovers_from_a_broken_channel(cluster, tiles, caplog):
    def close_channels(dask_worker):
        for session in find_plugin(dask_worker).sessions.values():
            for channel in session._channels:
                channel.close()

    with distributed.Client(cluster) as client, Session(8) as session:
        assert sum_all_rows(session, tiles) == {ROW_COUNT}
        client.run(close_channels, workers=[cluster.workers[0].address])
        assert sum_all_rows(session, tiles) == {ROW_COUNT}
    assert caplog.text.count("A worker was lost") == 1


def test_error_in_storing_a_received_block_reaches_the_client(cluster, tiles, monkeypatch):
    put_block = BlockStore.put_block

    def reject_received_block(store, key, *arguments, **options):
        if str(key).startswith("input-"):
            raise ResourceError("The disk is full")
        put_block(store, key, *arguments, **options)

    monkeypatch.setattr(BlockStore, "put_block", reject_received_block)
    with distributed.Client(cluster), Session(8) as session, pytest.raises(ResourceError, match="The disk is full"):
        sum_all_rows(session, tiles)


@pytest.mark.parametrize("url", ["/store/tiles-0", "memory://store/tiles-0"])
def test_tiles_are_equal_whichever_thread_unpickles_them(url):
    """A worker that took them for new tiles would load them again, and wait for its peers' boundaries for ever."""
    tiles = ClusteredTiles(Location.from_url(url), AxisPartition(10, 5), AxisPartition(10, 5))
    with ThreadPoolExecutor(1) as pool:
        copy = pool.submit(pickle.loads, pickle.dumps(tiles)).result()
    assert copy in {tiles}
    assert copy.directory == tiles.directory or not tiles.directory.is_local
    assert replace(tiles, directory=tiles.directory / "other") != tiles
