"""The format of a delimited text file: the user's options, and the dialect that is detected from the file."""

import csv
import re
from dataclasses import dataclass

from ...errors import InputError
from ...options import check_integer

WHITESPACE = " "  # as a delimiter, matches any sequence of spaces and tabs
NULL_MARKER = "\\N"  # how Hive, MySQL and PostgreSQL write a null
# The parser requires one byte between fields and one line for each row, so these replace a longer delimiter and a
# newline inside quotes.
DELIMITER_PLACEHOLDER = "\x02"
NEWLINE_PLACEHOLDER = "\uffff"
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")

Row = list[str]


@dataclass(frozen=True)
class TextOptions:
    """The user's options for the format of input files. An option that is None is detected or has a default.

    The field names are keyword arguments of `read_graph`, and the `repr` is part of a resumable load's fingerprint.
    """

    delimiter: str | None = None
    header: bool | None = None
    comments: str | None = None
    decimal: str | None = None
    quotes: bool | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    numeric_ids: bool | None = None
    format: str | None = None

    def __post_init__(self) -> None:
        delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(self.delimiter or "", self.delimiter)
        if delimiter is not None and not re.fullmatch(r'[^"\r\n]+', delimiter):
            raise InputError(f"The delimiter must be text without quotes or newlines, not {delimiter!r}.")
        object.__setattr__(self, "delimiter", delimiter)
        if self.skip_rows is not None:
            check_integer("skip_rows", self.skip_rows, minimum=0)
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(
                f"encoding must be the name of a text codec, such as utf-16 or cp1252, not {self.encoding!r}."
            ) from None

    @property
    def parser_delimiter(self) -> str | None:
        """The one-byte delimiter of the text that `shorten_delimiters` returns, or None if it is to be detected."""
        return DELIMITER_PLACEHOLDER if len((self.delimiter or "").encode()) > 1 else self.delimiter

    def shorten_delimiters(self, text: str) -> str:
        """Replace each delimiter of several bytes in `text` by `DELIMITER_PLACEHOLDER`."""
        if self.delimiter and self.delimiter != self.parser_delimiter:
            return text.replace(self.delimiter, DELIMITER_PLACEHOLDER)
        return text

    @property
    def placeholders(self) -> dict[str, str]:
        """The original text of each placeholder that this file may contain."""
        return {NEWLINE_PLACEHOLDER: "\n", DELIMITER_PLACEHOLDER: self.delimiter or DELIMITER_PLACEHOLDER}

    def restore_placeholders(self, text: str) -> str:
        """Replace each placeholder in `text` by its original."""
        return text.translate(str.maketrans(self.placeholders))

    @property
    def comment_markers(self) -> str:
        """The characters that may start a comment."""
        return "#%" if self.comments is None else self.comments

    @property
    def allows_quotes(self) -> bool:
        """Whether double quotes enclose fields. Otherwise they are ordinary characters."""
        return self.quotes is not False

    def split_line(self, line: str, delimiter: str) -> Row:
        """Split `line` at `delimiter` into fields without quotes and surrounding spaces."""
        if delimiter == WHITESPACE:
            line = line.replace("\t", " ").strip(" ")
        if '"' in line and self.allows_quotes:
            fields = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
        else:
            fields = re.split(" +", line) if delimiter == WHITESPACE else line.split(delimiter)
        return [field.strip(" ") for field in fields]

    def is_unambiguous_comment(self, line: str) -> bool:
        """Return whether `line` starts with an explicit comment marker, or with a default marker and whitespace."""
        if self.comments is None:
            return bool(re.match(r"\s*[#%]+(\s|$)", line))
        return line.lstrip().startswith(tuple(self.comments))

    def strip_trailing_comments(self, text: str) -> str:
        """Remove `# …` after each numeric row of `text`. Other rows are unchanged, since a string may contain `#`."""
        if "#" not in self.comment_markers or "#" not in text or not (" # " in text or "\t# " in text):
            return text
        return re.sub(r"(?m)^([-+\d.,;eE \t]*\d)[ \t]+# .*", r"\1", text)


@dataclass(frozen=True)
class Dialect:
    """The detected format of one text file."""

    options: TextOptions
    delimiter: str
    column_names: tuple[str, ...]
    has_integer_ids: bool
    header: tuple[str, ...] | None = None  # the fields of the header row, verbatim
    is_header_unambiguous: bool = False  # if True, a later row that equals the header cannot be data
    is_header_commented: bool = False  # whether the header starts with a comment marker
    skipped_line_count: int = 0  # the number of lines before the first data row
    has_rows: bool = False
    has_multiline_rows: bool = False  # whether the sample has a newline inside quotes
    numeric_columns: frozenset[str] = frozenset()
    float_formatted_columns: frozenset[str] = frozenset()  # columns whose integers are formatted like 7.0 or 7e+00
    decimal_separator: str | None = None
    leading_comments: tuple[str, ...] = ()  # the lines above the header or the first data row

    def is_comment(self, line: str, label: str) -> bool:
        """Return whether `line` of the file `label` is a comment. Raises `InputError` if `line` is ambiguous."""
        text = line.lstrip()
        if not text.startswith(tuple(self.options.comment_markers)):
            return False
        fields = self.options.split_line(text, self.delimiter)
        has_row_shape = len(fields) == len(self.column_names) and sum(map(bool, fields)) >= min(2, len(fields))
        is_invalid_id = self.has_integer_ids and not _SPREADSHEET_ERROR.match(text)
        if self.options.is_unambiguous_comment(line) or is_invalid_id or not has_row_shape:
            return True
        if tuple(self.options.split_line(text.lstrip(self.options.comment_markers), self.delimiter)) == self.header:
            return True
        if re.match(r"%[0-9A-Fa-f]{2}", text):  # a URL-encoded id
            return False
        raise build_comment_error(text, label)


def build_comment_error(line: str, label: str) -> InputError:
    """Return the error for a `line` of the file `label` that may be a comment or a row."""
    return InputError(
        f"The line {line[:80]!r} of {label} may be a comment, or a row whose first id starts with {line[0]}. "
        f"Pass --comments '{line[0]}' if it is a comment, or --comments '' if it is a row."
    )
