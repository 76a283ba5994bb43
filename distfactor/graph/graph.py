"""The `Graph` class: a store of tiles, node ids and metadata."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .. import hooks
from ..engine import Session, TaskExecutor
from ..errors import DamagedFileError
from ..hooks import HTMLReprMixin
from ..io.files.file_records import FileRecord
from ..kernels.spmm_propagation import estimate_buffer_bytes
from ..linalg.operators import SparseOperator
from ..linalg.reordering import Reordering
from ..linalg.reordering_record import decode_reordering, encode_reordering, list_tile_directories
from ..options import validate_options
from ..storage.fingerprint import compute_fingerprint
from ..storage.location import Location, PathLike
from ..storage.output_directory import DirectoryFormat
from .adjacency import build_adjacency_array
from .axis import GraphAxis
from .components import ConnectedComponents, find_components
from .metadata import GraphMetadata, InheritedPlacement, Kind, PlacementName

STORE_FORMAT = DirectoryFormat("distfactor graph store", "graph.json", 1)


@dataclass(frozen=True, eq=False, repr=False)
class Graph(HTMLReprMixin):
    """A graph whose nodes are numbered and whose matrix is tiled. `distfactor.read_graph` returns one."""

    directory: Location
    rows: GraphAxis
    columns: GraphAxis  # the same object as `rows` if the graph is undirected
    facts: GraphMetadata
    timings: dict[str, float] = field(default_factory=dict)
    reordering: Reordering | None = None  # the placement, which solvers use internally
    inherited_placement: InheritedPlacement | None = None

    @property
    def kind(self) -> Kind:
        """The kind of graph: "undirected", "directed" or "bipartite"."""
        return self.facts.kind

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns of the adjacency matrix."""
        return self.rows.axis.size, self.columns.axis.size

    @property
    def edges(self) -> int:
        """The number of distinct edges. An undirected edge counts once."""
        return self.facts.edge_count

    @property
    def nodes(self) -> Any:
        """A Dask DataFrame of the ids (`node`), names and attributes, in the order of the matrix's rows."""
        return _to_node_frame(self.rows)

    @property
    def targets(self) -> Any:
        """A Dask DataFrame of the ids of the matrix's columns. It differs from `nodes` only in a bipartite graph."""
        return _to_node_frame(self.columns)

    @property
    def node_sets(self) -> list[GraphAxis]:
        """The axes with distinct nodes: both if the graph is bipartite, and otherwise the rows."""
        return [self.rows, self.columns] if self.kind == "bipartite" else [self.rows]

    @property
    def adjacency(self) -> Any:
        """The adjacency matrix, as a Dask array of `sparse.COO` chunks."""
        if self.directory.lease:
            self.directory.lease.mark_referenced_by_dask()
        return build_adjacency_array(self.rows.tiles, self.facts.stored_bytes)

    @functools.cached_property
    def components(self) -> ConnectedComponents:
        """The connected components. A directed graph is treated as a bipartite graph of sources and targets."""
        return find_components(self, two_sided=self.kind != "undirected")

    @property
    def is_float32_safe(self) -> bool:
        """Whether the maximum weight magnitude is in [1e-4, 1e4], so that sums of squared weights fit in float32."""
        return 1e-4 <= self.facts.max_magnitude <= 1e4

    def get_neighbors(self, nodes: Any, *, direction: Literal["out", "in"] = "out", count: int | None = None) -> Any:
        """Return a pandas DataFrame of the edges of `nodes`: `node`, `neighbor` and `weight`, with any names.

        The first call builds an index, which is kept with the store. Later calls read only the edges that they return.

        Args:
            nodes: An id or a name, or a collection of them.
            direction: "in" lists the edges that end at `nodes`, which are then targets if the graph is bipartite.
            count: Return only this many edges of each node, by descending weight and then neighbour's degree.
        """
        from .lookup.neighbor_table import read_neighbor_table

        return read_neighbor_table(self, nodes, direction, count)

    def get_degrees(self, *, weighted: bool = True, side: Literal["nodes", "targets"] = "nodes") -> Any:
        """Return a Dask DataFrame of each node's `degree`, and `in_degree` and `out_degree` if the graph is directed.

        Args:
            weighted: Sum the weights of the edges, instead of counting them. A self-loop counts twice.
            side: "targets" selects the targets of a bipartite graph.
        """
        from .node_tables.degrees import build_degree_table
        from .node_tables.sources import get_side_index

        return build_degree_table(self, get_side_index(side), weighted).to_dask()

    def extract_subgraph(self, nodes: Any = None, targets: Any = None) -> Graph:
        """Return the graph of `nodes` and the edges between them, with their ids, names and attributes.

        Args:
            nodes: Ids or names: a collection, a table such as `get_members` returns, or a local community.
            targets: Likewise for a bipartite graph. A side that is omitted has all neighbours of the other side.
        """
        return hooks.import_graph_operation("extraction").extract_subgraph(self, nodes, targets)

    def contract_communities(self, labels: Any) -> Graph:
        """Return the graph with a node for each community, whose weights are the sums over this graph's edges.

        Args:
            labels: A result or a table of labels, as for `evaluate_partition`. Unlabelled nodes are omitted.
        """
        return hooks.import_graph_operation("contraction").contract_communities(self, labels)

    def to_edge_table(self) -> Any:
        """Return a Dask DataFrame with a row for each edge: `source`, `target`, and any `weight` and names."""
        from .export.tables import build_edge_frame

        return build_edge_frame(self)

    def to_networkx(self, attributes: Any = None, *, max_size: int = 5_000_000) -> Any:
        """Return this graph as a NetworkX graph, whose nodes are the ids.

        Args:
            attributes: A result, a table of nodes, or a list of those, whose columns become node attributes.
            max_size: The maximum number of nodes and edges. A larger graph raises `ResourceError`.
        """
        from .export.networks import convert_to_networkx

        return convert_to_networkx(self, attributes, max_size)

    def to_igraph(self, attributes: Any = None, *, max_size: int = 25_000_000) -> Any:
        """Return this graph as an igraph graph, with ids in the vertex attribute `name` and names in `label`.

        Args:
            attributes: A result, a table of nodes, or a list of those, whose columns become vertex attributes.
            max_size: The maximum number of nodes and edges. A larger graph raises `ResourceError`.
        """
        from .export.networks import convert_to_igraph

        return convert_to_igraph(self, attributes, max_size)

    def to_graphml(
        self, path: PathLike | Location, attributes: Any = None, *, storage_options: dict[str, Any] | None = None
    ) -> None:
        """Write this graph, of any size, as one GraphML file.

        Args:
            path: The path or URL of the file.
            attributes: A result, a table of nodes, or a list of those, whose columns become node attributes.
            storage_options: Options for the fsspec file system.
        """
        from .export.graphml import write_graphml

        write_graphml(self, Location.from_url(path, storage_options), attributes)

    def estimate_bucket_bytes(self, row_bytes: int) -> int:
        """Estimate the memory that one bucket needs: its stripe, ids and buffers, and `row_bytes` for each node."""
        row_bytes += estimate_buffer_bytes(max(self.shape)) + 3 * max(self.rows.id_bytes, self.columns.id_bytes)
        bucket_rows = max(self.rows.axis.bucket_rows, self.columns.axis.bucket_rows)
        return row_bytes * bucket_rows + self.facts.largest_stripe_bytes

    def create_executor(self) -> TaskExecutor:
        """Create an executor sized by this graph's entry count, and check that its workers can read the store."""
        executor = TaskExecutor(entry_count=self.facts.entry_count + sum(self.shape))
        error_hint = "Use a shared file system or an object store for the graph store or --work-dir."
        executor.check_path_accessible(self.directory, "the graph's store", error_hint)
        return executor

    def session(self, name: str, row_bytes: int) -> Session:
        """Open a session on this graph, for steps that use up to `row_bytes` of tall matrices for each node."""
        return Session(self.estimate_bucket_bytes(row_bytes), self.create_executor(), name)

    def matrix(self, session: Session) -> SparseOperator:
        """Return the adjacency matrix as a linear operator in `session`."""
        return SparseOperator(session, self.rows.tiles, self.columns.tiles)

    @validate_options
    def save(
        self,
        path: PathLike | Location,
        *,
        placement: PlacementName = "auto",
        storage_options: dict[str, Any] | None = None,
    ) -> Graph:
        """Write this graph to `path` as a store, which `read_graph` opens without ingestion. Return the saved graph.

        Args:
            path: The directory of the store.
            placement: The order of a second copy of the tiles, which keeps neighbours together and so speeds up
                solvers: by id, by communities, or none. auto retains the graph's placement, and otherwise chooses
                the best, or none if the gain is small.
            storage_options: Options for the fsspec file system.
        """
        destination = Location.from_url(path, storage_options)
        with STORE_FORMAT.stage_and_commit(destination) as staging_directory:
            executor = self.create_executor()
            error_hint = "Write to a shared file system or an object store."
            executor.check_path_accessible(staging_directory, "the output directory", error_hint)
            graph = hooks.place_graph(self, placement)
            copy_pairs = [
                (file, (staging_directory / directory.name).make_directory() / file.name)
                for directory, file in graph._list_store_files()
            ]
            task_count = 4 * executor.slot_count
            executor.map("copy-store", _copy_files, [copy_pairs[index::task_count] for index in range(task_count)])
            graph.write_manifest(staging_directory)
            # The manifest is read before the commit, after which a concurrent save may replace it.
            manifest = STORE_FORMAT.read_manifest(staging_directory)
        return Graph.open(destination, manifest)

    def _list_store_files(self) -> list[tuple[Location, Location]]:
        """List this graph's stripes, and the parts of its ids and attributes, as `(directory, file)` pairs."""
        axes = (self.rows, self.columns)
        id_tables = [table for axis in axes for table in (axis.stored_ids, axis.attributes) if table]
        directories = {axis.tiles.directory for axis in axes} | {table.directories[0] for table in id_tables}
        directories.update(list_tile_directories(self.reordering) if self.reordering else ())
        # After an interrupted save, the directory of the ids also has the parts of another graph.
        part_suffixes = tuple(f"-{table.token}.parquet" for table in id_tables)
        return [
            (directory, file)
            for directory in directories
            for file in directory.list_children()
            if not file.name.startswith(".") and file.name.endswith(".parquet") == file.name.endswith(part_suffixes)
        ]

    def write_manifest(self, directory: Location) -> None:
        """Write this graph's `graph.json` to `directory`."""
        records = {"graph": self.facts.to_json(), "rows": self.rows.to_json(), "columns": self.columns.to_json()}
        # In format version 1, "checksum" covers exactly those records, so each optional record has a separate checksum.
        manifest = {
            **records,
            "checksum": compute_fingerprint(records),
            "reading": self.facts.read_options,
            "reading_checksum": compute_fingerprint(self.facts.read_options),
            "input_files": self.facts.file_records,
            "source": self.facts.input_record,
        }
        if self.reordering:
            placement_record = encode_reordering(self.reordering)
            manifest |= {"placement": placement_record, "placement_checksum": compute_fingerprint(placement_record)}
        STORE_FORMAT.write_manifest(directory, manifest)

    @classmethod
    def open(cls, directory: Location, manifest: dict[str, Any] | None = None) -> Graph:
        """Open the store in `directory`. If `manifest` is None, it is read from `directory`."""
        manifest = manifest or STORE_FORMAT.read_manifest(directory)
        if not _has_valid_checksums(manifest):
            raise DamagedFileError(
                f"{directory / STORE_FORMAT.manifest_name} is damaged: it fails its checksum. Ingest the edges again."
            )
        rows = GraphAxis.from_json(manifest["rows"], manifest["columns"], directory)
        columns = GraphAxis.from_json(manifest["columns"], manifest["rows"], directory)
        metadata = GraphMetadata.from_json(manifest["graph"], manifest.get("reading", {}))
        file_records = tuple(map(FileRecord._make, manifest.get("input_files", ())))
        metadata = replace(metadata, file_records=file_records, input_record=manifest.get("source"))
        reordering = (
            decode_reordering(manifest["placement"], directory, rows.tiles) if "placement" in manifest else None
        )
        return cls(directory, rows, rows if metadata.kind == "undirected" else columns, metadata, reordering=reordering)

    def describe(self) -> str:
        """Return one line with the kind of graph and its numbers of nodes and edges."""
        row_count, column_count = self.shape
        node_count_text = f"{row_count:,} × {column_count:,}" if self.kind == "bipartite" else f"{row_count:,}"
        edge_noun = "weighted edges" if self.facts.weighted else "edges"
        return f"{self.kind}, {node_count_text} nodes, {self.edges:,} {edge_noun}"

    def __repr__(self) -> str:
        return f"<Graph: {self.describe()}>"


def _to_node_frame(side: GraphAxis) -> Any:
    """Return the ids and attributes of `side` as a Dask DataFrame."""
    table = side.attribute_table
    return table.to_dask(nullable_columns=table.schema.names[1:])


def _has_valid_checksums(manifest: dict[str, Any]) -> bool:
    """Return whether the records of `manifest`, including any optional ones, match their checksums."""
    records = {name: manifest.get(name) for name in ("graph", "rows", "columns")}
    return manifest.get("checksum") == compute_fingerprint(records) and all(
        manifest.get(f"{name}_checksum") == (compute_fingerprint(manifest[name]) if name in manifest else None)
        for name in ("reading", "placement")
    )


def _copy_files(pairs: Sequence[tuple[Location, Location]]) -> None:
    """Copy the file of each `(source, destination)` pair in `pairs`."""
    for source, destination in pairs:
        source.copy_file(destination)
