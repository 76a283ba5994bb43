"""Block-model graphs, sampled edge by edge in parallel, in time and memory that do not depend on the node count."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..._typing import Array
from ...engine import TaskExecutor
from ...errors import InputError
from ...limits import MAX_EDGES, MAX_NODES
from ...options import check_integer, check_positive, validate_options
from ...storage.arrow import to_arrow, write_parquet
from ...storage.location import Location, PathLike
from ...storage.output_directory import DirectoryFormat
from .graphon import Graphon, GraphonSampler, Positions

GENERATED_FORMAT = DirectoryFormat("distfactor generated graph", "_generated.json", 1)
# Readers of the edges skip names that start with an underscore.
LABELS_FILENAME = "_labels.parquet"
TARGET_LABELS_FILENAME = "_target_labels.parquet"

_BATCH_ROWS = 1 << 20
_MAX_FILE_ROWS = 1 << 23
_MAX_BLOCK_COUNT = 4096

_EdgeBatchSource = Callable[[], Iterator[tuple[Array, Array]]]


@validate_options
def generate(
    output: PathLike,
    *,
    nodes: int = 10_000,
    edges: int = 100_000,
    blocks: int = 4,
    model: Literal["flat", "tree"] = "flat",
    ratio: float = 0.1,
    heavy_tails: bool = False,
    targets: int | None = None,
    graphon: str | Any | None = None,
    density: float | None = None,
    positions: Positions = "midpoints",
    ids: Literal["sequential", "random", "strings"] = "sequential",
    files: int | None = None,
    random_state: int = 0,
) -> None:
    """Write a block-model graph, or a sample of a graphon, as Parquet, with its true blocks in `_labels.parquet`.

    Args:
        output: A new or empty directory.
        nodes: The number of nodes. They are divided evenly among the blocks.
        edges: The number of rows to sample. Rows are independent, so some may be duplicates.
        blocks: The number of blocks; a power of two for a tree.
        model: Whether all blocks are equidistant, or are the leaves of a binary tree.
        ratio: The edge rate between blocks divided by that within one. In a tree, its exponent is their distance.
        heavy_tails: Give degrees a Pareto distribution of density exponent 2.5, capped at the square root of `nodes`.
        targets: Make the graph bipartite, with this many targets.
        graphon: Join each pair of nodes independently by this function of their positions in [0, 1]: a formula such as
            '0.5 if max(x, y) < 0.2 else 0.1 * x * y', or in Python a function of arrays or a square table. `edges` is
            then the expected number. The labels get a column `position`, which `blocks` divides into equal intervals.
        density: For a graphon, instead of `edges`: the factor that converts its values to edge probabilities.
        positions: For a graphon: whether the nodes are evenly spaced, or independent and uniform.
        ids: Number the nodes from 0, or give them random 63-bit integers, or URLs.
        files: The number of edge files. By default up to 16, and more if each would exceed 8 million rows.
        random_state: The random seed.
    """
    block_model = _BlockModel(nodes, targets, blocks, model, ratio, heavy_tails, ids, random_state)
    block_model.check_parameters()
    check_integer("edges", edges, 1, MAX_EDGES)
    if files is not None:
        check_integer("files", files)
    sampler = None
    if graphon is not None:
        if block_model != replace(block_model, target_count=None, topology="flat", ratio=0.1, heavy_tails=False):
            raise InputError(
                "graphon cannot be combined with model, ratio, heavy_tails or targets. Omit those options."
            )
        sampler = GraphonSampler.from_options(
            Graphon.from_spec(graphon), nodes, edges, density, positions, random_state
        )
        edges = max(sampler.estimate_edge_count(), 1)
    elif density is not None or positions != "midpoints":
        raise InputError(
            f"density and positions apply only to a graphon, but density={density!r} and positions={positions!r}. "
            "Pass graphon, or omit them."
        )
    file_count = files or max(-(-edges // _MAX_FILE_ROWS), min(16, -(-edges // 100_000)))
    executor = TaskExecutor(entry_count=edges)
    with GENERATED_FORMAT.stage_and_commit(Location.from_url(output)) as directory:
        error_hint = "Write to a shared file system or an object store."
        executor.check_path_accessible(directory, "the output directory", error_hint)
        batch_sources = _plan_edge_files(block_model, sampler, edges, file_count)
        write_edges = functools.partial(_write_edges, block_model, directory)
        edge_count = sum(executor.map("draw-edges", write_edges, list(enumerate(batch_sources))))
        for label_filename, node_count in [(LABELS_FILENAME, nodes), (TARGET_LABELS_FILENAME, targets)]:
            if node_count:
                label_directory = (directory / label_filename).make_directory()
                write_labels = functools.partial(_write_labels, block_model, sampler, label_directory, node_count)
                executor.map("write-labels", write_labels, range(0, node_count, _BATCH_ROWS))
        manifest = block_model.to_json()
        if sampler:
            manifest |= {"model": "graphon", "density": float(sampler.density), "positions": positions}
        GENERATED_FORMAT.write_manifest(directory, {**manifest, "edges": edge_count})


@dataclass(frozen=True)
class _BlockModel:
    """A stochastic block model with equal blocks, each a contiguous range of node indices."""

    node_count: int
    target_count: int | None  # None unless the graph is bipartite
    block_count: int
    topology: str  # "flat" or "tree"
    ratio: float
    heavy_tails: bool
    id_format: str
    random_state: int

    def check_parameters(self) -> None:
        """Raise `InputError` for an invalid parameter, under the name of its `generate` option."""
        check_integer("nodes", self.node_count, 2, MAX_NODES)
        if self.target_count is not None:
            check_integer("targets", self.target_count, 1, MAX_NODES)
        check_integer("blocks", self.block_count, 1, _MAX_BLOCK_COUNT)
        check_positive("ratio", self.ratio)
        check_integer("random_state", self.random_state, 0)
        max_block_count = min(self.node_count // 2, self.target_count or self.node_count)
        if self.block_count > max_block_count:
            raise InputError(
                f"blocks must be at most {max_block_count:,}, not {self.block_count:,}: each block needs two nodes, "
                "and in a bipartite graph one target. Decrease blocks, or increase nodes or targets."
            )
        if self.topology == "tree" and self.block_count & (self.block_count - 1):
            raise InputError(
                f"blocks must be a power of two for model 'tree', not {self.block_count}. Change blocks, or model."
            )

    def to_json(self) -> dict[str, Any]:
        """Return the parameters under their keys in `_generated.json`."""
        return {
            "nodes": self.node_count,
            "targets": self.target_count,
            "blocks": self.block_count,
            "model": self.topology,
            "ratio": self.ratio,
            "heavy_tails": self.heavy_tails,
            "ids": self.id_format,
            "random_state": self.random_state,
        }

    def iter_edge_batches(self, part_index: int, edge_count: int) -> Iterator[tuple[Array, Array]]:
        """Yield `edge_count` edges as batches of sources and targets, from the random stream of `part_index`."""
        rng = np.random.default_rng([self.random_state, part_index])
        for start in range(0, edge_count, _BATCH_ROWS):
            yield self._sample_edges(rng, min(_BATCH_ROWS, edge_count - start))

    def find_blocks(self, node_indices: Array, node_count: int) -> Array:
        """Return the block index of each of `node_indices`, in a node set of size `node_count`."""
        return ((node_indices + 1) * self.block_count - 1) // node_count

    def compute_ids(self, node_indices: Array) -> pa.Array:
        """Return the id of each of `node_indices` in `id_format`: the index, its 63-bit hash, or a URL."""
        if self.id_format == "sequential":
            return to_arrow(node_indices)
        hashes = node_indices.astype(np.uint64) + np.uint64(self.random_state % 2**32 + 1)
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # each step is a bijection on 63 bits
            hashes = hashes * np.uint64(multiplier) & np.uint64(2**63 - 1)
            hashes ^= hashes >> np.uint64(31)
        ids = to_arrow(hashes.view(np.int64))
        if self.id_format == "random":
            return ids
        return pc.binary_join_element_wise("https://example.org/page", ids.cast(pa.string()), "/")

    def _sample_edges(self, rng: np.random.Generator, edge_count: int) -> tuple[Array, Array]:
        """Return the sources and targets of `edge_count` independent edges, without loops."""
        is_tree = self.topology == "tree"
        source_blocks = rng.integers(self.block_count, size=edge_count)
        # Both topologies are vertex-transitive, so it suffices to sample the offset of the target's block.
        all_offsets = np.arange(self.block_count)
        distances = np.frexp(all_offsets)[1] if is_tree else np.minimum(all_offsets, 1)
        rates = self.ratio ** distances.astype(float)
        offsets = rng.choice(self.block_count, edge_count, p=rates / rates.sum())
        target_blocks = source_blocks ^ offsets if is_tree else (source_blocks + offsets) % self.block_count
        source = self._sample_nodes(rng, source_blocks, self.node_count)
        target = self._sample_nodes(rng, target_blocks, self.target_count or self.node_count)
        while self.target_count is None and len(loops := np.flatnonzero(source == target)):
            target[loops] = self._sample_nodes(rng, target_blocks[loops], self.node_count)
        return source, target

    def _sample_nodes(self, rng: np.random.Generator, blocks: Array, node_count: int) -> Array:
        """Sample one node index from each of `blocks`, in a node set of size `node_count`.

        With heavy tails, the node at quantile q of its block has weight min(q^(−2/3), √node_count).
        """
        quantile = rng.random(len(blocks))
        if self.heavy_tails:
            cutoff = node_count**-0.25  # the cube root of the quantile below which the weight is capped
            mass = quantile * (3 - 2 * cutoff)
            quantile = np.where(mass < cutoff, mass * cutoff**2, ((mass + 2 * cutoff) / 3) ** 3)
        start = blocks * node_count // self.block_count
        stop = (blocks + 1) * node_count // self.block_count
        return np.minimum(start + (quantile * (stop - start)).astype(np.int64), stop - 1)


def _plan_edge_files(
    block_model: _BlockModel, sampler: GraphonSampler | None, edge_count: int, file_count: int
) -> list[_EdgeBatchSource]:
    """Return the source of each file's edge batches: a part of `sampler` if there is one, else of `block_model`."""
    if sampler:
        return [
            functools.partial(sampler.iter_edge_batches, part_index, file_count) for part_index in range(file_count)
        ]
    edge_offsets = [edge_count * part_index // file_count for part_index in range(file_count + 1)]
    return [
        functools.partial(
            block_model.iter_edge_batches, part_index, edge_offsets[part_index + 1] - edge_offsets[part_index]
        )
        for part_index in range(file_count)
    ]


def _write_edges(block_model: _BlockModel, directory: Location, task: tuple[int, _EdgeBatchSource]) -> int:
    """Write the edge file of `task`, a part index and its batch source, to `directory`. Return the row count."""
    part_index, iter_batches = task
    id_type = block_model.compute_ids(np.arange(1)).type
    schema = pa.schema([("src", id_type), ("dst", id_type)])

    def write_batches(stream: IO[bytes]) -> int:
        """Write all edge batches to `stream` as Parquet, and return the row count."""
        row_count = 0
        with pq.ParquetWriter(stream, schema, use_dictionary=False) as writer:
            for endpoints in iter_batches():
                row_count += len(endpoints[0])
                writer.write_table(pa.Table.from_arrays(list(map(block_model.compute_ids, endpoints)), schema=schema))
        return row_count

    return (directory / f"part-{part_index:05d}.parquet").write_file(write_batches)


def _write_labels(
    block_model: _BlockModel, sampler: GraphonSampler | None, directory: Location, node_count: int, start: int
) -> None:
    """Write the true blocks of one batch of nodes, from index `start`, as a Parquet part in `directory`."""
    node_indices = np.arange(start, min(start + _BATCH_ROWS, node_count))
    blocks = block_model.find_blocks(node_indices, node_count)
    table = pa.Table.from_arrays([block_model.compute_ids(node_indices), to_arrow(blocks)], ["node", "block"])
    if sampler:
        positions = sampler.compute_positions(node_indices)
        table = table.set_column(1, "block", to_arrow((positions * block_model.block_count).astype(np.int64)))
        table = table.append_column("position", to_arrow(positions))
    write_parquet(directory / f"part-{start // _BATCH_ROWS:05d}.parquet", table)
