"""The buckets and blocks of an axis."""

from hypothesis import given
from hypothesis import strategies as st

from distfactor.engine.execution.placement import Placement
from distfactor.runtime.partitioning import AxisPartition, Resources


@given(
    size=st.integers(1, 10**9),
    entry_count=st.integers(1, 10**11),
    worker_count=st.integers(1, 300),
)
def test_blocks_partition_axis_and_fit_memory_budget(size, entry_count, worker_count):
    axis = AxisPartition.choose(size, entry_count)
    bucket_bytes = 20_000_000
    placement = Placement(Resources(worker_count, 2, 4_000_000_000), bucket_bytes)
    blocks = placement.get_blocks(axis)
    assert [block.start for block in blocks] == [0, *(block.stop for block in blocks[:-1])]
    assert blocks[-1].stop == size
    assert max(len(block.buckets) for block in blocks) * bucket_bytes <= placement.resources.block_bytes
