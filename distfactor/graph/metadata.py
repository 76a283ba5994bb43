"""The statistics of a stored graph, and their JSON form in `graph.json`."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..io.files.file_records import FileRecord
from ..io.input_record import InputRecord
from ..storage.location import Location

Kind = Literal["undirected", "directed", "bipartite"]
PlacementName = Literal["auto", "id", "communities", "none"]


class InheritedPlacement(NamedTuple):
    """The placement of the graph that edges were added to, which `Graph.save` continues."""

    method: str
    key_files: list[list[Location]] | None  # the vector files of each node set's sort keys; None to compute the order


@dataclass(frozen=True)
class GraphMetadata:
    """The kind, counts, weight range and fingerprint of a graph."""

    kind: Kind
    edge_count: int  # an undirected edge counts once
    entry_count: int  # the number of non-zeros in the matrix
    loop_count: int
    duplicate_count: int  # the number of input rows that were merged into another edge
    weighted: bool
    has_integer_weights: bool  # whether every weight is an integer
    min_weight: float
    max_magnitude: float
    degree_sum: float  # the sum of the absolute values of all entries
    stored_bytes: int
    largest_stripe_bytes: int
    fingerprint: str  # a hash of the ids and the entries
    salt: int = 0  # the salt for hashing string ids
    origin: str = ""  # a short description of the input
    read_options: dict[str, Any] = field(default_factory=dict, hash=False)  # `read_graph` options, for `read_new_edges`
    file_records: tuple[FileRecord, ...] = ()  # the input files, which `add_edges` must not add again
    input_record: InputRecord | None = field(default=None, compare=False)  # None for a graph from memory

    def to_json(self) -> dict[str, Any]:
        """Return the "graph" record of the manifest.

        The keys are fixed for format version 1, because the earliest reader of that version rejects unknown keys.
        The `read_graph` options are therefore stored outside this record.
        """
        return {
            "kind": self.kind,
            "edges": self.edge_count,
            "entries": self.entry_count,
            "loops": self.loop_count,
            "repeats_merged": self.duplicate_count,
            "weighted": self.weighted,
            "whole_weights": self.has_integer_weights,
            "least_weight": self.min_weight,
            "largest_magnitude": self.max_magnitude,
            "degree_sum": self.degree_sum,
            "stored_bytes": self.stored_bytes,
            "largest_stripe_bytes": self.largest_stripe_bytes,
            "fingerprint": self.fingerprint,
            "salt": self.salt,
            "origin": self.origin,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any], read_options: dict[str, Any]) -> GraphMetadata:
        """Build the metadata from a manifest's "graph" `record` and its `read_options`. Unknown keys are ignored."""
        return cls(
            kind=record["kind"],
            edge_count=record["edges"],
            entry_count=record["entries"],
            loop_count=record["loops"],
            duplicate_count=record["repeats_merged"],
            weighted=record["weighted"],
            has_integer_weights=record["whole_weights"],
            min_weight=record["least_weight"],
            max_magnitude=record["largest_magnitude"],
            degree_sum=record["degree_sum"],
            stored_bytes=record["stored_bytes"],
            largest_stripe_bytes=record["largest_stripe_bytes"],
            fingerprint=record["fingerprint"],
            salt=record["salt"],
            origin=record["origin"],
            read_options=read_options,
        )
