"""Detection of a text file's delimiter, header, column types and decimal separator from its first lines.

General-purpose sniffers (DuckDB's, Python's) do not support repeated spaces as a delimiter, and misclassify a first
edge with string ids as a header.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, takewhile

from ...errors import InputError
from ..column_names import make_names_unique
from .dialect import DELIMITER_PLACEHOLDER, NEWLINE_PLACEHOLDER, NULL_MARKER, WHITESPACE, Dialect, Row, TextOptions
from .header_detection import NUMBER, HeaderDetector, build_header_length_error
from .quoted_newlines import mask_quoted_newlines
from .signatures import check_no_signature

# In order of preference: the least likely to occur in an id is first. Hive's default is \x01.
_DELIMITERS = ("\x01", "\t", ";", ",", "|")
_SAMPLE_ROWS = 100  # the maximum number of rows from which the dialect is detected
_SPACE_SEPARATED_NUMBERS = re.compile(r"(?=.*\d +[-+.\d])[-+\d.,eE\s]*")
_FLOAT_FORMATTED_INTEGER = re.compile(r".*(\.0+|\.\d{15,}e\+\d+)")  # as pandas and numpy.savetxt write it

_IndexedLine = tuple[int, str]  # the index of a line in its file, and its text


def detect_dialect(
    text: str, label: str, options: TextOptions, min_field_count: int, *, is_strict: bool = True
) -> Dialect | None:
    """Detect the dialect of the file `label` from its initial `text`, or return None if `text` has only comments.

    The first `min_field_count` columns contain ids. A first row that may be a header or data raises `InputError` if
    `is_strict`, and is otherwise treated as data.
    """
    if options.format != "edgelist":
        check_no_signature(text, label)
    delimiters = options.parser_delimiter or "".join((*_DELIMITERS, WHITESPACE))
    text = "".join(mask_quoted_newlines(options.shorten_delimiters(text), delimiters, options))
    lines = options.strip_trailing_comments(text).split("\n")
    initial_lines, sample = _sample_lines(lines, options)
    if not sample:
        return None

    delimiter, column_count = choose_delimiter(sample, label, options, min_field_count)
    second_half = sample[(len(sample) + 1) // 2 :]  # the first half may contain a title and a header
    data_rows = [row for line in second_half if len(row := options.split_line(line, delimiter)) == column_count]
    id_column_count = min(column_count, min_field_count)
    detector = HeaderDetector(label, column_count, id_column_count, data_rows)
    ids = [field for row in data_rows for field in row[:id_column_count]]
    has_integer_ids = bool(data_rows) and all(re.fullmatch(r"-?\d+", field) for field in ids)
    dialect = Dialect(options, delimiter, tuple(str(index + 1) for index in range(column_count)), has_integer_ids)

    commented_header = _find_commented_header(initial_lines, dialect, detector)
    table_lines = _drop_comments([line for line in initial_lines if line[0] not in commented_header], dialect, detector)
    if not table_lines:
        return None
    rows = [options.split_line(line, delimiter) for _, line in table_lines]
    title_row_count = detector.count_title_rows(rows, [index for index, _ in table_lines], options.header)
    first_line_index, first_line = table_lines[title_row_count]
    line_number = first_line_index + (options.skip_rows or 0) + 1

    has_header = options.header
    header: Row | None = None
    if has_header is None or commented_header:
        uncommented_lines = islice(_iter_uncommented_lines(lines, options), title_row_count, None)
        other_lines = (line for _, line in uncommented_lines if line != first_line)
        has_header = detector.is_header(rows[title_row_count], other_lines)
        if commented_header and not has_header and not title_row_count:
            (header,) = commented_header.values()
            has_header = False
        elif options.header:
            has_header = True
    if has_header is None and is_strict:
        raise InputError(
            f"The first row of {label} ({', '.join(rows[title_row_count])[:80]}) may be a header or data. "
            "Pass --header or --no-header."
        )
    if title_row_count and not has_header and table_lines[title_row_count - 1][0] == first_line_index - 1:
        title = table_lines[title_row_count - 1][1]
        detector.check_title(rows[title_row_count - 1], _is_prose(title, delimiter), line_number - 1)
    rows = rows[title_row_count:]
    if has_header:
        header = rows.pop(0)
    skipped_lines = lines[: first_line_index + bool(has_header)]
    dialect = replace(
        dialect,
        skipped_line_count=sum(1 + line.count(NEWLINE_PLACEHOLDER) for line in skipped_lines),
        has_rows=bool(rows),
        has_multiline_rows=NEWLINE_PLACEHOLDER in text,
        is_header_commented=header is not None and not has_header,
        leading_comments=tuple(line.strip("#% \t") for line in lines[:first_line_index][:_SAMPLE_ROWS]),
    )
    data_rows = [row for row in rows if len(row) == column_count]
    if header is not None:
        is_quoted = table_lines[-1][1].startswith('"')
        header_fields = _align_header(header, data_rows, is_quoted)
        if len(header_fields) != column_count:
            raise build_header_length_error(header, detector, line_number)
        dialect = _name_columns(replace(dialect, header=tuple(header)), detector, header_fields, data_rows)
    return _detect_column_types(dialect, detector, data_rows)


def _sample_lines(lines: list[str], options: TextOptions) -> tuple[list[_IndexedLine], list[str]]:
    """Return the non-blank `lines` up to the end of the sample, and the sample of up to `_SAMPLE_ROWS` table rows.

    Lines that start with a comment marker are sampled only if there are no other lines.
    """
    uncommented_lines = list(islice(_iter_uncommented_lines(lines, options), _SAMPLE_ROWS))
    if len(uncommented_lines) == _SAMPLE_ROWS:
        lines = lines[: uncommented_lines[-1][0] + 1]
    initial_lines = list(_iter_nonblank_lines(lines))
    if uncommented_lines:
        return initial_lines, [line for _, line in uncommented_lines]
    return initial_lines, [line for _, line in initial_lines if not options.is_unambiguous_comment(line)][:_SAMPLE_ROWS]


def _iter_nonblank_lines(lines: list[str]) -> Iterator[_IndexedLine]:
    """Yield those `lines` that contain more than whitespace and delimiters, each with its index."""
    return ((index, line) for index, line in enumerate(lines) if line.strip(f" \t,;|{DELIMITER_PLACEHOLDER}"))


def _iter_uncommented_lines(lines: list[str], options: TextOptions) -> Iterator[_IndexedLine]:
    """Yield the non-blank `lines` that do not start with a comment marker, each with its index."""
    markers = tuple(options.comment_markers)
    return ((index, line) for index, line in _iter_nonblank_lines(lines) if not line.lstrip().startswith(markers))


def _is_prose(line: str, delimiter: str) -> bool:
    """Return whether `delimiter` occurs in `line` as it does in a sentence: as a space, or before one."""
    return "\t" not in line and (delimiter == WHITESPACE or f"{delimiter} " in line)


def _find_commented_header(lines: list[_IndexedLine], dialect: Dialect, detector: HeaderDetector) -> dict[int, Row]:
    """Return `{line index: fields}` for the last leading comment of `lines` if it is a header, and otherwise `{}`."""
    options = dialect.options
    markers = options.comment_markers
    comments = list(takewhile(lambda line: line[1].lstrip().startswith(tuple(markers)), lines))
    if options.header is False or len(comments) in (0, len(lines)):
        return {}
    index, line = comments[-1]
    text = line.lstrip().lstrip(markers)
    fields = options.split_line(text.lstrip(), dialect.delimiter)
    is_url_encoded = re.match(r"\s*%[0-9A-Fa-f]{2}", line)
    if (
        len(fields) != detector.column_count
        or not all(fields[:2])
        or any(map(NUMBER.fullmatch, fields))
        or is_url_encoded
    ):
        return {}
    is_marker_attached = not text[0].isspace()
    is_header = detector.is_commented_header(fields, is_marker_attached, _is_prose(text, dialect.delimiter))
    is_requested = options.header and (
        is_marker_attached or dialect.has_integer_ids or detector.has_likely_names(fields)
    )
    return {index: fields} if is_header or is_requested else {}


def _drop_comments(lines: list[_IndexedLine], dialect: Dialect, detector: HeaderDetector) -> list[_IndexedLine]:
    """Return `lines` without comments, including a commented-out standard header such as `#src,dst`."""
    options = dialect.options
    table_lines: list[_IndexedLine] = []
    for index, line in lines:
        line_without_marker = line.lstrip().lstrip(options.comment_markers)
        is_commented_header = (
            not table_lines
            and line_without_marker != line.lstrip()
            and detector.has_standard_names(options.split_line(line_without_marker, dialect.delimiter))
        )
        if not is_commented_header and not dialect.is_comment(line, detector.label):
            table_lines.append((index, line))
    return table_lines


def choose_delimiter(sample: list[str], label: str, options: TextOptions, min_field_count: int) -> tuple[str, int]:
    """Return the delimiter that splits the most lines of `sample` into equally many fields, and that field count.

    Ids may contain spaces, so whitespace has the lowest priority, unless it separates numbers.
    """
    if options.allows_quotes:  # a delimiter inside quotes does not separate fields
        sample = [re.sub(r'(?<![^\s,;|\x01\x02])"(?:[^"]|"")*"', _mask_delimiters, line) for line in sample]
    # For each delimiter: the second half of the rows that have the most frequent field count, and the fraction of
    # the sample that has that count.
    candidates: dict[str, list[Row]] = {}
    match_fractions: dict[str, float] = {}
    for delimiter in [options.parser_delimiter] if options.parser_delimiter else [*_DELIMITERS, WHITESPACE]:
        rows = [options.split_line(line, delimiter) for line in sample]
        if field_counts := Counter(len(row) for row in reversed(rows) if len(row) > 1):
            field_count, row_count = field_counts.most_common(1)[0]
            candidates[delimiter] = [row for row in rows if len(row) == field_count][row_count // 2 :]
            match_fractions[delimiter] = row_count / len(rows)

    majority_candidates = {
        delimiter: rows for delimiter, rows in candidates.items() if match_fractions[delimiter] >= 0.5
    }
    if any(
        _has_only_decimal_commas(rows, min_field_count)
        for delimiter, rows in majority_candidates.items()
        if delimiter != ","
    ):
        majority_candidates.pop(",", None)
    if WHITESPACE in majority_candidates and not options.delimiter:
        is_numeric = [
            all(map(NUMBER.fullmatch, column)) for column in zip(*majority_candidates[WHITESPACE], strict=True)
        ]
        if all(is_numeric) and any(map(_SPACE_SEPARATED_NUMBERS.fullmatch, sample)):
            return WHITESPACE, len(is_numeric)
        if len(majority_candidates) > 1 or (min_field_count == 1 and not any(is_numeric)):
            del majority_candidates[WHITESPACE]
    if eligible_candidates := majority_candidates or (candidates if min_field_count > 1 else {}):
        selected_delimiter = max(eligible_candidates, key=lambda delimiter: match_fractions[delimiter])
        return selected_delimiter, len(candidates[selected_delimiter][0])
    if min_field_count > 1:
        raise InputError(
            f"{label} has one column, and an edge list requires two. Its first line is {sample[0][:80]!r}. "
            "Pass its separator as --delimiter."
        )
    return options.parser_delimiter or "\t", 1


def _mask_delimiters(quoted_field: re.Match[str]) -> str:
    """Return the text of `quoted_field` with each possible delimiter replaced by an underscore."""
    return re.sub(r"[\s,;|\x01\x02]", "_", quoted_field[0])


def _has_only_decimal_commas(rows: list[Row], id_column_count: int) -> bool:
    """Return whether `rows` contain commas, and each is a decimal separator.

    If `id_column_count` > 1, a comma in one of the first `id_column_count` columns gives False.
    """
    fields_with_commas = [(index, field) for row in rows for index, field in enumerate(row) if "," in field]
    return bool(fields_with_commas) and all(
        (index >= id_column_count or id_column_count == 1) and NUMBER.fullmatch(field) and field[-1] != ","
        for index, field in fields_with_commas
    )


def _align_header(header: Row, data_rows: list[Row], is_quoted: bool) -> Row:
    """Return `header` with an empty name for R's row numbers, or for a delimiter that ends each of `data_rows`."""
    if data_rows and len(header) == len(data_rows[0]) - 1:
        if is_quoted and [row[0] for row in data_rows] == [str(index + 1) for index in range(len(data_rows))]:
            return ["", *header]
        if not any(row[-1] for row in data_rows):
            return [*header, ""]
    return header


def _name_columns(dialect: Dialect, detector: HeaderDetector, header: Row, data_rows: list[Row]) -> Dialect:
    """Return `dialect` with a unique name for each column, from `header`.

    An unnamed column gets a name of spaces, which column inference ignores. If it may contain weights, it is named
    by its one-based index instead.
    """
    is_numeric = [_is_mostly_numeric([row[index] for row in data_rows]) for index in range(len(header))]
    names = [
        dialect.options.restore_placeholders(name)
        or (str(index + 1) if index > 0 and is_numeric[index] else " " * (index + 1))
        for index, name in enumerate(header)
    ]
    is_unambiguous = any(is_numeric) or detector.has_likely_names(header)
    return replace(dialect, column_names=tuple(make_names_unique(names)), is_header_unambiguous=is_unambiguous)


def _detect_column_types(dialect: Dialect, detector: HeaderDetector, data_rows: list[Row]) -> Dialect:
    """Return `dialect` with the numeric columns and the decimal separator of `data_rows`."""
    columns = dict(zip(dialect.column_names, map(list, zip(*data_rows, strict=True)), strict=False))
    numeric_columns = frozenset(name for name, fields in columns.items() if _is_mostly_numeric(fields))
    float_columns = [name for name in numeric_columns if all(map(_FLOAT_FORMATTED_INTEGER.fullmatch, columns[name]))]
    value_fields = [field for row in data_rows for field in row[detector.id_column_count :]]
    return replace(
        dialect,
        numeric_columns=numeric_columns,
        float_formatted_columns=frozenset(float_columns),
        decimal_separator=dialect.options.decimal or detect_decimal_separator(value_fields),
    )


def _is_mostly_numeric(fields: list[str]) -> bool:
    """Return whether more than half of the non-empty `fields` are numbers."""
    nonempty_fields = [field for field in fields if field not in ("", NULL_MARKER)]
    number_count = sum(bool(re.fullmatch(r"[+-]?[\d.,]+([eE][+-]?\d+)?", field)) for field in nonempty_fields)
    return 2 * number_count > len(nonempty_fields)


def detect_decimal_separator(fields: list[str]) -> str | None:
    """Return "," if one of `fields` has an unambiguous decimal comma, or else None. 1,234 is ambiguous."""
    for field in fields:
        if "," in field and NUMBER.fullmatch(field) and not re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3})+", field):
            return ","
    return None
