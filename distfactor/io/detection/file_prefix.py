"""The first rows of a text file, against which each format that resembles an edge list is tested."""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from ..files.file_listing import InputFile
from ..formats.adjacency_list import SAMPLE_LINES, list_data_lines
from ..text.dialect import Dialect, Row, TextOptions
from ..text.streams import LineSplit, TextSample

_DATA_LINE_START = re.compile(r"(?m)^[ \t]*[^#%\s]")
_MAX_ESTIMATE_RATIO = 3  # the tolerated ratio between a file's row count and its estimate from the file's size


class Reading(NamedTuple):
    """An interpretation of a file other than as an edge list."""

    advice: str  # a sentence that names the options
    is_likely: bool = True  # if False, it is only offered with a question about the columns
    excludes_edge_list: bool = False  # whether the evidence is so strong that an edge list is not offered


@dataclass(frozen=True)
class FilePrefix:
    """The `sample` of `file`, with the `dialect` that it has as a table, or None if it has none."""

    file: InputFile
    sample: TextSample
    options: TextOptions
    dialect: Dialect | None

    @functools.cached_property
    def indexed_lines(self) -> list[tuple[int, str]]:
        """The first lines other than comments and blank lines, with their indices."""
        return list_data_lines(self.sample.text, self.options)

    @property
    def lines(self) -> list[str]:
        return [line for _, line in self.indexed_lines]

    @property
    def is_complete(self) -> bool:
        """Whether `lines` extends to the end of the file."""
        return self.sample.is_complete and len(self.indexed_lines) <= SAMPLE_LINES

    @property
    def table_start(self) -> int:
        """The number of leading `lines` that `dialect` treats as a title or a header."""
        return sum(index < self.dialect.skipped_line_count for index, _ in self.indexed_lines) if self.dialect else 0

    @functools.cached_property
    def rows(self) -> list[Row]:
        """The fields of `lines` under `dialect`, or under any usual delimiter if there is none."""
        if self.dialect is None:
            return [re.split(r"[\s,;|]+", line.strip()) for line in self.lines]
        options = self.options
        return [options.split_line(options.shorten_delimiters(line), self.dialect.delimiter) for line in self.lines]

    def get_line_number(self, index: int) -> int:
        """Return the one-based number in the file of `lines[index]`."""
        return (self.options.skip_rows or 0) + self.indexed_lines[index][0] + 1

    def has_line_count(self, line_count: int) -> bool:
        """Return whether the file has `line_count` data lines. It is read only if its size makes that plausible."""
        if self.is_complete or line_count < len(self.indexed_lines):
            return line_count == len(self.indexed_lines) and self.is_complete
        text = self.sample.text
        estimate = LineSplit(self.file, self.options).byte_count * text.count("\n") / len(text)
        is_plausible = self.sample.is_complete or 1 / _MAX_ESTIMATE_RATIO < line_count / estimate < _MAX_ESTIMATE_RATIO
        return is_plausible and line_count == self._line_count

    @functools.cached_property
    def _line_count(self) -> int:
        blocks = [self.sample.text] if self.sample.is_complete else LineSplit(self.file, self.options).iter_blocks()
        return sum(map(_count_data_lines, blocks))


def _count_data_lines(block: str) -> int:
    """Count the lines of `block` that are neither blank nor comments."""
    if block.endswith("\n") and not re.match(r"\s", block) and not any(map(block.__contains__, ("#", "%", "\n\n"))):
        return block.count("\n")
    return len(_DATA_LINE_START.findall(block))
