"""The base class of all results, and their storage as a summary, Parquet tables and JSON documents."""

import copy
import functools
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import pyarrow as pa

from .. import hooks
from .._typing import Array
from ..engine import TaskExecutor
from ..errors import InputError
from ..graph.graph import Graph
from ..graph.node_tables.attributes import join_node_tables
from ..graph.node_tables.sources import get_side_index, open_side_tables
from ..hooks import HTMLReprMixin
from ..runtime.config import get_local_thread_count
from ..runtime.progress import record_timing
from ..storage.fingerprint import compute_fingerprint
from ..storage.location import Location, PathLike
from ..storage.output_directory import DirectoryFormat
from ..tables.partitioned_table import PartitionedTable, to_pandas
from .indexes.store import IndexStore
from .row_finder import RowFinder, read_repeated_rows

SideName = Literal["nodes", "targets"]

RESULT_FORMAT = DirectoryFormat("distfactor result", "summary.json", 1)
_MANIFEST_ONLY_KEYS = ("format", "version", "type", "tables", "documents", "files")  # omitted from `Result.summary`


@dataclass(frozen=True, eq=False, repr=False)
class Result(HTMLReprMixin):
    """The output of a method. Subclasses add typed accessors for its fields.

    A subclass must add no fields and must be exported by the package, because `load` resolves it by class name.

    Attributes:
        summary: The options, statistics and timings, saved as `summary.json`.
        tables: The node tables by name, each saved as `NAME.parquet`.
        documents: Further JSON values by name, each saved as `NAME.json`.
        method: The name of the method that computed the result.
    """

    summary: dict[str, Any]
    tables: dict[str, PartitionedTable]
    documents: dict[str, Any] = field(default_factory=dict)

    method: ClassVar[str]

    @property
    def nodes(self) -> Any:
        """A Dask DataFrame with a row for each node, and the input's ids in column `node`."""
        return self.tables["nodes"].to_dask()

    def get_nodes(self, nodes: Any, *, side: SideName = "nodes") -> Any:
        """Return a pandas DataFrame of the rows of some nodes. A lookup by id reads only that node's row group.

        Args:
            nodes: An id or a name, a collection of them, or a table with a column `node`.
            side: "targets" looks up the rows of `targets`.
        """
        table = self.get_node_table(side)
        if "query" in table.schema.names:
            return to_pandas(read_repeated_rows(table, nodes, side.removesuffix("s")))
        return to_pandas(self.take_node_rows(side, self.get_row_finder(side).resolve_rows(nodes)))

    def take_node_rows(self, side: str, rows: Array) -> pa.Table:
        """Read `rows` of the table `side`. The last single row is cached, since several queries may be about it."""
        cached_key, table = self._last_node_row
        if (key := (side, *rows[:2].tolist())) != cached_key:
            table = self.get_node_table(side).take_rows(rows, thread_count=get_local_thread_count())
            if len(rows) == 1:
                self._last_node_row[:] = key, table
        return table

    @functools.cached_property
    def _last_node_row(self) -> list[Any]:
        return [None, None]

    def search_nodes(self, text: str, count: int = 10, *, side: SideName = "nodes") -> Any:
        """Return a pandas DataFrame of the `node`, and any `name`, of the first `count` nodes that match `text`.

        The node with that id is first. Next are the names and text ids that start with `text`, and then those in which
        it starts a later word, each in alphabetical order. Case and accents are ignored. It builds an index.

        Args:
            text: An id, or the start of a word in a name or a text id, which may be followed by the next words.
            count: The maximum number of nodes.
            side: "targets" searches the rows of `targets`.
        """
        self.get_node_table(side)  # checks that the side exists
        return to_pandas(self.get_row_finder(side).search_ids(text, count))

    def keep_indexes(self, path: PathLike | Location, *, storage_options: dict[str, Any] | None = None) -> Self:
        """Return this result with indexes that are kept under `path`, where later processes reuse them.

        Lookups, searches, similar nodes and the first 500 members of a community then read a few blocks of an index,
        which is built on first use.

        Args:
            path: A directory that all workers can access. Many results can share it.
            storage_options: Options for the fsspec file system.
        """
        result = replace(self)
        tokens = {name: [table.token, list(table.lengths)] for name, table in self.tables.items()}
        result.indexes.directory = Location.from_url(path, storage_options) / compute_fingerprint(tokens)
        return result

    @functools.cached_property
    def indexes(self) -> IndexStore:
        """The indexes of the node tables."""
        return IndexStore(sum(map(len, self.tables.values())))

    def join_attributes(self, attributes: Any, *, side: SideName = "nodes") -> Any:
        """Return a Dask DataFrame like `nodes`, followed by other columns for the same nodes.

        Args:
            attributes: A graph, for the other columns of its node list; a table or file of nodes; or another result.
            side: "targets" extends `targets`.
        """
        table = self.get_node_table(side)
        if "query" in table.schema.names:
            raise InputError("join_attributes requires one row for each node. Use nodes.merge for several queries.")
        # The last table is that of the targets, or the only one.
        joined_table = join_node_tables(table, [open_side_tables(attributes)[-get_side_index(side)]])
        return joined_table.to_dask(nullable_columns=joined_table.schema.names[len(table.schema) :])

    def get_node_table(self, side: str) -> PartitionedTable:
        """Return the table `side`, which is "nodes" or "targets"."""
        get_side_index(side)
        if side not in self.tables:
            raise InputError(f"This result of {self.method} has no {side}. Its tables are: {', '.join(self.tables)}.")
        return self.tables[side]

    def get_row_finder(self, side: str) -> RowFinder:
        """Return the lookup of the ids and names of `side`. Targets without a table of their own are the nodes."""
        table_name = side if side in self.tables else "nodes"
        if table_name not in self._row_finders:
            table = self.get_node_table(table_name)
            self._row_finders[table_name] = RowFinder(table, table_name.removesuffix("s"), self.indexes)
        return self._row_finders[table_name]

    @functools.cached_property
    def _row_finders(self) -> dict[str, RowFinder]:
        return {}

    def save(self, path: PathLike | Location, *, storage_options: dict[str, Any] | None = None) -> None:
        """Write `summary.json` and the tables to `path`, a directory that is new, empty or an earlier result."""
        with RESULT_FORMAT.stage_and_commit(Location.from_url(path, storage_options)) as directory:
            self.write_files(directory)

    def write_files(self, directory: Location) -> None:
        """Write the tables, the documents and finally `summary.json` to the empty `directory`."""
        summary = copy.deepcopy(self.summary)
        executor = TaskExecutor(entry_count=sum(map(len, self.tables.values())))
        executor.check_path_accessible(
            directory, "the output directory", "Write to a shared file system or an object store."
        )
        with record_timing(summary.setdefault("timings", {}), "write"):
            table_entries = {name: table.write(directory / f"{name}.parquet") for name, table in self.tables.items()}
        for name in self.documents:
            self.write_document(name, directory)
        contents = {"tables": table_entries, "documents": list(self.documents)}
        RESULT_FORMAT.write_manifest(
            directory, {"method": self.method, "type": type(self).__name__, **summary, **contents}
        )

    @classmethod
    def read_document(cls, name: str, directory: Location, tables: dict[str, PartitionedTable]) -> Any:
        """Read the document `name` from `directory`, which also has `tables`."""
        return (directory / f"{name}.json").read_json()

    def write_document(self, name: str, directory: Location) -> None:
        """Write the document `name` to `directory`."""
        (directory / f"{name}.json").write_json(self.documents[name])

    def describe(self) -> str:
        """Return the text summary of the result that `repr` shows."""
        return self.method

    def __repr__(self) -> str:
        return self.describe()


def load_result(directory: Location) -> Result:
    """Open the result saved in `directory`, as an instance of its original class. Tables are read lazily."""
    manifest = RESULT_FORMAT.read_manifest(directory, "type", "tables", "documents")
    result_type = hooks.find_public_class(manifest["type"])
    if not (isinstance(result_type, type) and issubclass(result_type, Result)):
        raise InputError(
            f"{directory} contains a {manifest['type']}, which this release does not support. Upgrade distfactor."
        )
    summary = {name: value for name, value in manifest.items() if name not in _MANIFEST_ONLY_KEYS}
    tables = {
        name: PartitionedTable.open(directory / f"{name}.parquet", entry) for name, entry in manifest["tables"].items()
    }
    documents = {name: result_type.read_document(name, directory, tables) for name in manifest["documents"]}
    return result_type(summary, tables, documents)


def summarize_graph(graph: Graph) -> dict[str, Any]:
    """Return the metadata of `graph` that a result's summary records under the key "graph"."""
    facts = graph.facts
    return {
        "kind": facts.kind,
        "shape": list(graph.shape),
        "edges": facts.edge_count,
        "weighted": facts.weighted,
        "repeats_merged": facts.duplicate_count,
        "fingerprint": facts.fingerprint,
        "input": facts.input_record,
    }


def serialize_options(**options: Any) -> dict[str, Any]:
    """Return `options` as JSON values, with NumPy scalars converted to Python scalars."""
    return {name: value.item() if hasattr(value, "item") else value for name, value in options.items()}
