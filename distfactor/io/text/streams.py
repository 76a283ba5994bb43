"""Decompressed and decoded streams over text files, and their division into byte ranges and blocks of lines."""

import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fsspec.utils import infer_compression, read_block
from isal import isal_zlib

from ...errors import InputError
from ...storage.arrow import from_string_buffers
from ...storage.filesystems.store_errors import raise_if_transient, redact_urls
from ...storage.location import Location
from ..files.file_listing import InputFile
from .dialect import TextOptions

BLOCK_BYTES = 1 << 20  # the minimum size of a block of lines that is parsed in one call
SPLIT_BYTES = 1 << 24  # the size of the byte range of one split
MAX_LINE_BYTES = 1 << 24
_SAMPLE_BYTES = 1 << 18  # the size of the file prefix from which the format and the dialect are detected
_MAX_COMMENT_BYTES = 1 << 21  # the maximum size of the comments before the first row
# These two estimates affect only load balancing, and whether a file's rows are counted.
_ESTIMATED_ROW_BYTES = 12
_ESTIMATED_COMPRESSION_RATIO = 3


class TextSample(NamedTuple):
    """The initial lines of a text file."""

    text: str
    is_complete: bool  # whether `text` extends to the end of the file
    skipped_lines: list[str]  # the lines that the option `skip_rows` excludes from `text`


@dataclass(frozen=True)
class LineSplit:
    """The base of an `InputSplit` over the lines of `file` that start within `byte_range`. None selects all lines."""

    file: InputFile
    options: TextOptions
    byte_range: range | None = field(default=None, kw_only=True)

    @property
    def label(self) -> str:
        return repr(self.file.location)

    @property
    def byte_count(self) -> int:
        """The size of the split in bytes, which is an estimate for a compressed file."""
        if self.byte_range:
            return len(self.byte_range)
        return self.file.size * (_ESTIMATED_COMPRESSION_RATIO if _get_compression(self.file.location) else 1)

    @property
    def row_count(self) -> int:
        """The estimated number of rows."""
        return 1 + self.byte_count // _ESTIMATED_ROW_BYTES

    def get_file_split(self) -> Self:
        """Return the split that covers the entire file."""
        return replace(self, byte_range=None)

    def divide(self, split_bytes: int | None = None) -> list[Self]:
        """Divide the file into byte ranges of `split_bytes`, unless it is compressed or has no LF byte to split at."""
        split_bytes = split_bytes or SPLIT_BYTES
        location = self.file.location
        if (
            self.file.size <= split_bytes
            or _get_compression(location)
            or "\n".encode(self.options.encoding or "utf-8").removeprefix(b"\xef\xbb\xbf") != b"\n"
            or b"\n" not in location.fs.cat_file(location.path, start=0, end=_SAMPLE_BYTES)
        ):
            return [self]
        starts = range(0, self.file.size, split_bytes)
        return [replace(self, byte_range=range(start, start + split_bytes)) for start in starts]

    def iter_blocks(self, skipped_line_count: int = 0, block_bytes: int | None = None) -> Iterator[str]:
        """Yield complete lines in blocks of about `block_bytes`.

        The first `options.skip_rows` lines of the file are omitted, and then `skipped_line_count` more.
        """
        with _open_text_stream(self.file.location, self.options, self.byte_range) as stream:
            if not self.byte_range or self.byte_range.start == 0:
                for _ in range((self.options.skip_rows or 0) + skipped_line_count):
                    stream.readline()
            while block := _read_lines(stream, block_bytes or BLOCK_BYTES, self.label):
                yield block


def read_sample(file: InputFile, options: TextOptions) -> TextSample:
    """Read the initial lines of `file`, extending the sample if it contains only comments."""
    label = repr(file.location)
    with _open_text_stream(file.location, options) as stream:
        skipped_lines = [stream.readline() for _ in range(min(options.skip_rows or 0, _MAX_COMMENT_BYTES))]
        text = _read_lines(stream, _SAMPLE_BYTES, label).removeprefix("\ufeff")
        has_only_comments = not re.search(r"(?m)^[ \t]*[^#%\s]", text)
        if has_only_comments:
            text += _read_lines(stream, _MAX_COMMENT_BYTES, label)
        is_complete = not stream.read(1)
    if has_only_comments and not is_complete and not re.search(r"(?m)^[ \t]*(?![#%]+\s)\S", text):
        raise InputError(f"{label} starts with more than 2 MB of comments. Remove them.")
    if "\0" in text:
        raise _build_encoding_error(file.location, options)
    return TextSample(text, is_complete, skipped_lines)


def read_text(file: InputFile, options: TextOptions) -> str:
    """Read all of `file` into this process."""
    return "".join(LineSplit(file, options).iter_blocks())


def to_string_array(text: str) -> pa.Array:
    """Return an array whose only element is `text`. Unlike `pa.array`, this does not import pandas."""
    data = np.frombuffer(text.encode(), np.uint8)
    return from_string_buffers(np.array([0, len(data)]), data).view(pa.large_string())


def split_lines(block: str) -> pa.Array:
    """Return the lines of `block`, without any byte-order mark."""
    return pc.split_pattern(to_string_array(block.removesuffix("\n").removeprefix("\ufeff")), "\n").values


@contextmanager
def open_decompressed(location: Location) -> Iterator[IO[bytes]]:
    """Open `location` as a binary stream, decompressed according to its suffix. Read errors become `InputError`."""
    try:
        with location.fs.open(location.path, "rb", compression=_get_compression(location)) as stream:
            yield stream
    except (EOFError, isal_zlib.error, lzma.LZMAError) as error:  # type: ignore[misc]
        raise InputError(f"{location} is truncated or damaged ({error}). Copy or write it again.") from None
    except OSError as error:
        raise_if_transient(error, location)
        raise InputError(f"Cannot read {location}: {redact_urls(str(error))}") from None


def _get_compression(location: Location) -> str | None:
    """Return the name of the compression codec that the suffix of `location` implies, or None."""
    return infer_compression(location.name.lower())


@contextmanager
def _open_text_stream(location: Location, options: TextOptions, byte_range: range | None = None) -> Iterator[IO[str]]:
    """Open the lines of `location` that start within `byte_range`, or all lines, decoded with `options.encoding`."""
    with open_decompressed(location) as stream:
        if byte_range:
            stream = io.BytesIO(read_block(stream, byte_range.start, len(byte_range), b"\n"))
        try:
            yield io.TextIOWrapper(stream, options.encoding or "utf-8-sig")
        except UnicodeError:
            raise _build_encoding_error(location, options) from None


def _build_encoding_error(location: Location, options: TextOptions) -> InputError:
    return InputError(
        f"{location} is not {options.encoding or 'UTF-8'} text. Pass its encoding: --encoding utf-16 for Excel's "
        "Unicode text, or --encoding cp1252 for its Western European CSV. If the file is binary, pass its --format."
    )


def _read_lines(stream: IO[str], character_count: int, label: str) -> str:
    """Read `character_count` characters from `stream`, and then to the end of the line."""
    block = stream.read(character_count)
    line_remainder = stream.readline(MAX_LINE_BYTES)
    if len(line_remainder) == MAX_LINE_BYTES:
        raise InputError(f"{label} has a line of more than {MAX_LINE_BYTES:,} characters. Write one row per line.")
    return block + line_remainder
