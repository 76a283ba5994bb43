"""The order and the memory use of the sums over a table's blocks."""

import threading
import weakref

import dask.array as da
import numpy as np
import pytest

import distfactor
from distfactor.spca.data import data_table
from distfactor.spca.data.data_table import DataTable


class SumExpression:
    """A term whose sums record the order of addition."""

    def __init__(self, text):
        self.text = text

    def __add__(self, other):
        return SumExpression(f"({self.text} + {other.text})")


def label_block(block):
    """Return a `SumExpression` labeled with the first entry of `block`."""
    return SumExpression(f"{block[0, 0]}")


@pytest.mark.parametrize("block_count", [1, 2, 5, 16, 33, 150])
def test_sum_over_blocks_order_is_independent_of_backend_and_threads(monkeypatch, block_count):
    monkeypatch.setattr(data_table, "BLOCK_VALUE_COUNT", 1)
    array = np.arange(block_count)[:, None]
    expected = DataTable(da.from_array(array, 1)).sum_over_blocks("label", label_block).text
    assert expected.replace("(", "").replace(")", "") == " + ".join(map(str, range(block_count)))
    for thread_count in (1, 3):
        with distfactor.configure(threads=thread_count):
            assert DataTable(array).sum_over_blocks("label", label_block).text == expected


@pytest.mark.parametrize("lazy", [False, True])
def test_sum_over_blocks_bounds_live_term_count(monkeypatch, lazy):
    monkeypatch.setattr(data_table, "BLOCK_VALUE_COUNT", 1)
    live_terms = weakref.WeakSet()
    live_counts = []
    lock = threading.Lock()

    class TrackedTerm:
        def __init__(self, value):
            self.value = value
            with lock:
                live_terms.add(self)
                live_counts.append(len(live_terms))

        def __add__(self, other):
            return TrackedTerm(self.value + other.value)

    array = np.ones((500, 1))
    table = DataTable(da.from_array(array, 1) if lazy else array)
    with distfactor.configure(threads=2):
        assert table.sum_over_blocks("count", lambda block: TrackedTerm(len(block))).value == 500
    assert max(live_counts) <= 40
