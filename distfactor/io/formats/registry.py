"""The names of the input formats, and their recognition from suffixes and magic bytes."""

from collections.abc import Sequence
from typing import Literal

from ...errors import InputError
from ...storage.location import Location
from ..files.file_listing import InputFile, get_suffix

TableFormat = Literal["csv", "parquet", "arrow", "orc", "jsonl", "mtx", "npz"]
GraphFormat = Literal[
    TableFormat, "edgelist", "adjlist", "matrix", "metis", "dimacs", "pajek", "gml", "graphml", "gexf", "lgl"
]

# A file in one of these formats is one matrix or graph, which the calling process loads.
MATRIX_FORMATS = ("mtx", "npz", "matrix")
NETWORK_FORMATS = ("pajek", "gml", "graphml", "gexf", "lgl")

_SUFFIXES = {
    "parquet": (".parquet", ".parq", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "orc": (".orc",),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "adjlist": (".adjlist",),
    "metis": (".graph", ".metis"),
    "dimacs": (".dimacs", ".col", ".clq", ".gr"),
    "pajek": (".net", ".paj", ".pajek"),
    **{name: (f".{name}",) for name in ("mtx", "npz", "gml", "graphml", "gexf", "lgl")},
}
_FORMATS_BY_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes}
_FORMATS_BY_MAGIC_BYTES = {b"PAR1": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}


def get_suffix_format(location: Location) -> str | None:
    """Return the format that the suffix of `location` implies, or None."""
    return _FORMATS_BY_SUFFIX.get(get_suffix(location))


def detect_format(files: Sequence[InputFile]) -> str:
    """Return the format of `files`: from a suffix, or else from the magic bytes of the first that is not empty."""
    files_by_format = {get_suffix_format(file.location): file for file in reversed(files)}
    files_by_format.pop(None, None)
    if len(files_by_format) > 1:
        first_file, second_file, *_ = files_by_format.values()
        raise InputError(
            f"{first_file.location} and {second_file.location} have different formats. Pass one, or a glob that "
            "matches one format."
        )
    if name := next(iter(files_by_format), None):
        return name
    if (file := next((file for file in files if file.size), None)) is None:
        return "csv"
    filesystem, path = file.location.fs, file.location.path
    prefix = filesystem.cat_file(path, start=0, end=8)
    # Text may also start with "ORC", but an ORC file repeats it before its last byte.
    if prefix.startswith(b"ORC") and filesystem.cat_file(path, start=max(0, file.size - 4))[:3] == b"ORC":
        return "orc"
    return next((name for magic, name in _FORMATS_BY_MAGIC_BYTES.items() if prefix.startswith(magic)), "csv")


def build_format_error(label: str, format_name: str, cause: str) -> InputError:
    """Return the error for the file `label`, which is not valid in the format `format_name` because of `cause`."""
    return InputError(
        f"Cannot read {label} as {format_name}: {cause.rstrip('.')}. Fix the file or, if it has another format, "
        "pass that as --format (csv for delimited text)."
    )
