"""The stages of an execution plan overlap, so threads with different timings must neither lose a block nor deadlock."""

import time

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import distfactor
from distfactor.engine import BlockRows, StoredTiles, Tall


def delay_block(block, rows, seed):
    """Return a copy of `block` after a delay of 0 or 5 ms, chosen at random from `seed` and `rows`."""
    time.sleep(np.random.default_rng([seed, rows.start]).choice([0, 0.005]))
    return block + 0


def raise_error_on_block(block, rows, is_last_block):
    """Raise `ZeroDivisionError` on the last block if `is_last_block`, and otherwise on the first block."""
    if (rows.stop == rows.axis.size) if is_last_block else (rows.start == 0):
        time.sleep(0.05)  # lets the other threads start waiting for this block
        raise ZeroDivisionError
    return block


@pytest.fixture
def operands(rng):
    """A sparse matrix, its operator in an open session with 4 threads, and a dense right operand."""
    matrix = scipy.sparse.random_array((200, 120), density=0.1, rng=rng).tocsr()
    with distfactor.configure(bucket_rows=16, threads=4):
        graph = distfactor.read_graph(matrix)
        with graph.session("test", 16) as session:
            yield matrix, graph.matrix(session), rng.normal(size=(120, 2))


@pytest.mark.parametrize("seed", range(4))
def test_chained_products_are_correct_with_random_delays(operands, seed):
    matrix, operator, expected = operands
    x = Tall.from_array(operator.session, operator.columns, expected)
    for step in range(3):
        product = (operator @ x).map(delay_block, BlockRows, 10 * seed + step)
        x = (operator.T @ product).map(delay_block, BlockRows, 100 * seed + step) - x
        expected = matrix.T @ (matrix @ expected) - expected
    del product
    assert_allclose(x.to_array(), expected, rtol=1e-10)


@pytest.mark.parametrize("is_last_block", [False, True])
def test_block_failure_aborts_later_stages(operands, is_last_block):
    _, operator, initial_values = operands
    x = Tall.from_array(operator.session, operator.columns, initial_values).map(
        raise_error_on_block, BlockRows, is_last_block
    )
    with pytest.raises(ZeroDivisionError):
        (operator.T @ (operator @ x)).to_array()


def test_overlapping_folds_load_tiles_once(rng, monkeypatch):
    matrix = scipy.sparse.random_array((64, 64), density=0.2, rng=rng).tocsr()
    loaded_starts = []
    load_tiles = StoredTiles.load

    def load_tiles_with_delay(tiles, rows, column_ranges):
        """Record `rows.start`, and load the tiles, after a delay of 0.1 s for the first row block."""
        loaded_starts.append(rows.start)
        time.sleep(0.1 * (rows.start == 0))
        return load_tiles(tiles, rows, column_ranges)

    with distfactor.configure(bucket_rows=16, threads=4):
        graph = distfactor.read_graph(matrix)
        monkeypatch.setattr(StoredTiles, "load", load_tiles_with_delay)
        with graph.session("test", 8) as session:
            operator = graph.matrix(session)
            x = rng.normal(size=(64, 1))
            actual = (operator @ (operator @ Tall.from_array(session, operator.columns, x))).to_array()
    assert_allclose(actual, matrix @ (matrix @ x))
    assert sorted(loaded_starts) == [0, 16, 32, 48]
