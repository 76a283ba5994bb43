"""Tall matrices, sessions and task execution. Higher layers import the engine through this module only."""

from ..kernels.tile_block import TileBlock
from .checkpoints import Checkpoints
from .dask_backend.client import (
    connect_client,
    get_active_client,
    has_configured_scheduler,
    local_cluster,
    register_worker_setup,
)
from .dask_backend.subclusters import map_on_subclusters
from .execution.placement import Placement
from .execution.plan import BlockRows
from .executor import IN_PROCESS_MAX_ENTRIES, TaskExecutor, limit_threads_to_memory, partition_by_weight
from .local_matrix import LocalMatrix
from .saved import StoredMatrix, save, write_block
from .session import Session
from .shuffle import TableShuffle, receive_sender_tables, receive_table, route_tables, send_rows
from .shuffle_routing import ShuffleFile, ShuffleInput, ShuffleReader, reduce_files, route_sections
from .tall import Reduction, Tall, column_dots, combine, compute, defer_inner, hstack, inner, sum_columns
from .tile_passes import fold_tiles, multiply_chain, multiply_packed, multiply_tiles
from .tile_store import ClusteredTiles, MappedTiles, StoredTiles, Stripe, Tiles
from .union_find import Hooks, UnionFindJob, flatten_forest, union_vertices

__all__ = [
    "IN_PROCESS_MAX_ENTRIES",
    "BlockRows",
    "Checkpoints",
    "ClusteredTiles",
    "Hooks",
    "LocalMatrix",
    "MappedTiles",
    "Placement",
    "Reduction",
    "Session",
    "ShuffleFile",
    "ShuffleInput",
    "ShuffleReader",
    "StoredMatrix",
    "StoredTiles",
    "Stripe",
    "TableShuffle",
    "Tall",
    "TaskExecutor",
    "TileBlock",
    "Tiles",
    "UnionFindJob",
    "column_dots",
    "combine",
    "compute",
    "connect_client",
    "defer_inner",
    "flatten_forest",
    "fold_tiles",
    "get_active_client",
    "has_configured_scheduler",
    "hstack",
    "inner",
    "limit_threads_to_memory",
    "local_cluster",
    "map_on_subclusters",
    "multiply_chain",
    "multiply_packed",
    "multiply_tiles",
    "partition_by_weight",
    "receive_sender_tables",
    "receive_table",
    "reduce_files",
    "register_worker_setup",
    "route_sections",
    "route_tables",
    "save",
    "send_rows",
    "sum_columns",
    "union_vertices",
    "write_block",
]
