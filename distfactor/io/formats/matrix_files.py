"""Matrix Market and `.npz` input. SciPy reads a file entirely into the memory of this process."""

import io
import re
import zipfile
import zlib
from typing import Any

import pyarrow.compute as pc

from ...errors import InputError
from ..files.file_listing import InputFile
from ..text.streams import open_decompressed, split_lines

_BANNER = re.compile(rb"(?i)(?:\xef\xbb\xbf)?\s*%+ ?MatrixMarket[ \t]+(\w+)[ \t]+(\w+)[ \t]+(\w+)[ \t]+([\w-]+).*\n")
_COMMENTS_AND_SIZE = re.compile(rb"((?:\s*+%.*+\n)*+)\s*(.*\n?)")
_BLOCK_BYTES = 1 << 24
_NUMBER = r"-?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|-?(?i:nan|inf|infinity)"
_VALUE_COUNTS = {"pattern": 0, "complex": 2}  # the number of values of an entry, if it is not 1


def read_sparse_matrix(file: InputFile, format_name: str) -> Any:
    """Read `file`, whose format is "mtx" or "npz", as a SciPy matrix, and validate its indices."""
    import scipy.sparse

    with open_decompressed(file.location) as stream:
        content = stream.read()
    is_matrix_market = format_name == "mtx"
    try:
        if is_matrix_market:
            return _parse_matrix_market(content, repr(file.location))
        matrix = scipy.sparse.load_npz(io.BytesIO(content))
        if hasattr(matrix, "check_format"):
            matrix.check_format()  # loading does not validate the indices
        return matrix
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, OverflowError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        # NumPy's own message for a file in another format recommends unpickling it.
        cause = f" ({str(error).rstrip('.')})" if is_matrix_market else ""
        writer_name = "scipy.io.mmwrite" if is_matrix_market else "scipy.sparse.save_npz"
        raise InputError(
            f"{file.location} is damaged, or is not a sparse matrix{cause}. Write it with {writer_name}."
        ) from None


def _parse_matrix_market(content: bytes, label: str) -> Any:
    """Parse `content`, the file `label`, with checks for the entries that SciPy would silently truncate."""
    import scipy.io

    if not (banner := _BANNER.match(content)) or not (preamble := _COMMENTS_AND_SIZE.match(content, banner.end())):
        raise ValueError("Its first line is not a %%MatrixMarket banner")
    object_name, layout, field, symmetry = (word.decode().lower() for word in banner.groups())
    is_coordinate = layout == "coordinate"
    size = re.search(rb"%[ \t]*(\d+[ \t]+\d+[ \t]+(\d+))\s*\Z", preamble[1]) if is_coordinate else None
    if size and content[preamble.start(2) :].strip().count(b"\n") + 1 == int(size[2]):
        raise InputError(f"The size line of {label} ({size[1].decode()}) is commented out. Remove its %.")
    _check_entries(content, preamble.end(), 2 * is_coordinate, _VALUE_COUNTS.get(field, 1), label)

    def parse_as(symmetry: str) -> Any:
        """Parse the entries with `symmetry`. Integers are parsed as reals, because some files mislabel 2.5 or 1e3."""
        header = f"%%MatrixMarket {object_name} {layout} {'real' if field == 'integer' else field} {symmetry}\n"
        stream = io.BytesIO(b"".join((header.encode(), memoryview(content)[preamble.start(2) :], b"\n")))
        return scipy.io.mmread(stream, spmatrix=False)

    matrix = parse_as(symmetry)
    if is_coordinate and symmetry != "general" and matrix.tocsr().nnz < matrix.nnz:
        stored = parse_as("general").tocsr().astype(bool)
        if stored.multiply(stored.T).count_nonzero() > stored.diagonal().sum():
            raise InputError(
                f"{label} is declared {symmetry} but stores entries in both directions, which would be doubled. "
                f"Replace '{symmetry}' by 'general' in its first line."
            )
    return matrix


def _check_entries(content: bytes, start: int, index_count: int, value_count: int, label: str) -> None:
    """Raise `InputError` unless each line of `content` from `start` has `index_count` + `value_count` numbers."""
    entry_pattern = r"\s+".join([r"\d+"] * index_count + [f"({_NUMBER})"] * value_count)
    while start < len(content):
        stop = content.find(b"\n", start + _BLOCK_BYTES) + 1 or len(content)
        lines = split_lines(content[start:stop].decode())
        invalid_lines = lines.filter(pc.invert(pc.match_substring_regex(lines, rf"^\s*({entry_pattern})?\s*$")))
        if len(invalid_lines):
            raise InputError(
                f"The line {invalid_lines[0].as_py()[:80]!r} of {label} does not have the {index_count} indices and "
                f"{value_count} value(s) that the banner declares. Fix the line or the banner."
            )
        start = stop
