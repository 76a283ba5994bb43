"""Vectors with a value for each node, which tasks write in parts and read in full."""

from collections.abc import Sequence

from .._typing import Array
from ..engine import ShuffleFile, ShuffleInput, ShuffleReader, TaskExecutor, reduce_files
from ..storage.location import Location
from ..storage.section_file import write_sections

_ARRAY_NAME = "values"


def write_vector(file: Location, values: Array) -> Location:
    """Write the 1-D array `values` to `file`, and return `file`."""
    write_sections(file, {_ARRAY_NAME: values})
    return file


def read_vectors(files: Sequence[Location]) -> Array:
    """Return the concatenation of the vectors that `write_vector` wrote to `files`, as a new array."""
    senders = [ShuffleFile(file, (index,)) for index, file in enumerate(files)]
    return ShuffleReader(ShuffleInput(senders, range(1))).read_by_sender(_ARRAY_NAME)


def merge_vectors(executor: TaskExecutor, directory: Location, files: Sequence[Location]) -> list[Location]:
    """Return files with the same concatenation as `files`, which every task can read with few requests."""
    return reduce_files(executor, directory, files, lambda inputs, output: write_vector(output, read_vectors(inputs)))
