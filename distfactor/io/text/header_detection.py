"""Detection of the title and header rows of a text table, from field counts, types and column names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from ...errors import InputError
from ..column_names import find_paired_names, is_likely_column_name, is_node_header, is_row_id_name, is_standard_header
from .dialect import NULL_MARKER, Row

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_MAX_SEARCHED_ROWS = 10  # the number of leading rows that are searched for the title and the table's first row


@dataclass(frozen=True)
class HeaderDetector:
    """Classifies the first rows of the file `label` by comparing them with `data_rows`."""

    label: str
    column_count: int
    id_column_count: int  # the number of leading columns that contain ids
    data_rows: list[Row]  # a sample of the rows below the title and the header

    def count_title_rows(self, rows: list[Row], line_indices: list[int], has_header: bool | None) -> int:
        """Return the number of leading `rows`, which are at `line_indices`, that are a title.

        Rows count as a title only if a header or a numeric id column follows them. `has_header` is the user's option.
        """
        searched_rows = rows[:_MAX_SEARCHED_ROWS]
        header_indices = (index for index, row in enumerate(searched_rows) if self.has_likely_names(row))
        if has_header is not False and (header_index := next(header_indices, None)) is not None:
            if not any(map(self._is_possible_data_row, rows[:header_index])):
                return header_index
            is_standard = self.has_standard_names(rows[header_index])
            line_gaps = [second - first for first, second in pairwise(line_indices[header_index - 1 :][:3])]
            if is_standard and line_gaps[0] > 1 and line_gaps[1:] == [1]:  # a blank line ends the title
                return header_index
            if is_standard and not self._has_text_in_numeric_column(rows[0]):
                raise InputError(
                    f"Row {header_index + 1} of {self.label} ({', '.join(rows[header_index])}) matches a header, "
                    "but the preceding rows parse as data. Prefix each title line with '# ', or pass --no-header."
                )
        first_table_row_index = next(
            (index for index, row in enumerate(searched_rows) if not self._is_title_row(row)), 0
        )
        has_numeric_ids = any(index < self.id_column_count for index in self._find_numeric_columns())
        if has_header or self._has_text_in_numeric_column(rows[first_table_row_index]) or has_numeric_ids:
            return first_table_row_index
        return 0

    def is_header(self, first_row: Row, other_lines: Iterable[str]) -> bool | None:
        """Return whether `first_row` is a header, or None if it is ambiguous. `other_lines` are the lines below it."""
        has_index_column = not first_row[0]  # pandas and R leave the name of their row index empty
        first_ids = [field for field in first_row[: self.id_column_count + has_index_column] if field]
        sample_ids = [field for row in self.data_rows for field in row[: self.id_column_count]]
        has_pandas_default_names = [field for field in first_row if field] in (["0", "1"], ["0", "1", "2"])
        if self.id_column_count == 2 and has_pandas_default_names:
            return has_index_column or (bool(sample_ids) and not any(map(NUMBER.fullmatch, sample_ids)))

        has_standard_names = self.has_standard_names(first_row)
        if not has_standard_names and (NULL_MARKER in first_row or any(map(NUMBER.fullmatch, first_row))):
            return False
        has_likely_names = self.has_likely_names(first_row)
        has_type_mismatch = self._has_text_in_numeric_column(first_row)
        # This check precedes the search for repeated ids, because a covariance matrix repeats its header as row labels.
        if has_type_mismatch and (has_likely_names or has_index_column):
            return True

        remaining_text = "\n".join(other_lines)
        if self.column_count == 1 and re.search(r'[^-+.,\deE"\s]', remaining_text):  # the column has other text too
            has_type_mismatch = False
        is_repeated = any(_has_field(remaining_text, field) for field in first_ids)
        sample_patterns = set(map(_mask_digits, sample_ids))
        has_id_pattern = any(
            _mask_digits(field) in sample_patterns for field in first_ids if _mask_digits(field) != field
        )
        if is_repeated or has_id_pattern:
            has_header_evidence = has_type_mismatch or has_standard_names or (has_likely_names and not has_id_pattern)
            return None if has_header_evidence else False
        if has_likely_names or has_type_mismatch:
            return True
        # URLs, email addresses and serial numbers are ids if the other ids have the same syntax.
        sample_syntaxes = set(map(_get_id_syntax, sample_ids))
        first_syntaxes = set(map(_get_id_syntax, first_ids)) - {frozenset()}
        has_id_syntax = bool(first_syntaxes & sample_syntaxes if sample_ids else first_syntaxes)
        return False if self.id_column_count == 1 or has_id_syntax else None

    def is_commented_header(self, row: Row, is_marker_attached: bool, is_prose: bool) -> bool:
        """Return whether `row`, the last comment before the data, names the columns.

        Args:
            row: The fields of the comment.
            is_marker_attached: Whether the comment starts like `#name`, and not like `# name`.
            is_prose: Whether its delimiter could be the punctuation of a sentence: a space, or a comma and a space.
        """
        has_likely_names = self.has_likely_names(row)
        if self.has_standard_names(row) or (has_likely_names and is_marker_attached):
            return True
        if self.id_column_count == 1 or self.column_count < 3:
            return False
        paired_names = find_paired_names(row)
        # If the first two columns are the endpoints, reading the columns by position gives the same graph.
        if not is_marker_attached and row[:2] not in paired_names and all(len(name) == 1 for name in row[:2]):
            return False
        if paired_names:
            return True
        is_id_first = (has_likely_names and is_node_header(row)) or (
            is_row_id_name(row[0]) and (has_likely_names or not is_prose)
        )
        if has_likely_names and not is_id_first:
            return False
        return (is_id_first or not is_prose) and (self._has_text_in_numeric_column(row) or not is_marker_attached)

    def check_title(self, row: Row, is_prose: bool, line_number: int) -> None:
        """Raise `InputError` if `row`, a title directly above the data, may be a header of the wrong length."""
        names = [field for field in row if field]
        has_likely_names = is_standard_header(names) or all(map(is_likely_column_name, names[:2]))
        if len(names) >= 2 and (self.column_count > 2 or not is_prose) and (has_likely_names or not is_prose):
            raise build_header_length_error(row, self, line_number)

    def has_likely_names(self, row: Row) -> bool:
        """Return whether `row` has a header's field count, and standard or plausible column names."""
        names = [field for field in row if field]
        if len(names) < min(2, self.column_count) or len(row) not in (self.column_count - 1, self.column_count):
            return False
        return self.has_standard_names(names) or all(map(is_likely_column_name, names[:2]))

    def has_standard_names(self, row: Row) -> bool:
        """Return whether `row` has the standard column names of an edge list or a node list."""
        return is_standard_header(row) or (self.id_column_count == 1 and is_node_header(row))

    def _find_numeric_columns(self) -> set[int]:
        """Return the indices of the columns that contain only numbers in `data_rows`."""
        columns = zip(*self.data_rows, strict=True)
        return {index for index, column in enumerate(columns) if all(map(NUMBER.fullmatch, column))}

    def _has_text_in_numeric_column(self, row: Row) -> bool:
        """Return whether `row` has a non-empty, non-numeric field in a column that is numeric in `data_rows`."""
        fields = [row[index] for index in self._find_numeric_columns() if index < len(row)]
        return any(field and not NUMBER.fullmatch(field) for field in fields)

    def _is_possible_data_row(self, row: Row) -> bool:
        """Return whether `row` has `column_count` fields, no empty id and no text in a numeric column."""
        has_all_ids = all(row[: self.id_column_count])
        return len(row) == self.column_count and has_all_ids and not self._has_text_in_numeric_column(row)

    def _is_title_row(self, row: Row) -> bool:
        """Return whether `row` has no numeric id, and a field count that does not match `column_count`."""
        has_too_few_values = sum(map(bool, row)) < min(2, self.column_count)
        has_length_mismatch = len(row) not in (self.column_count, max(2, self.column_count - 1))
        has_numeric_id = any(map(NUMBER.fullmatch, row[: self.id_column_count]))
        return (has_too_few_values or has_length_mismatch) and not has_numeric_id


def build_header_length_error(header: Row, detector: HeaderDetector, line_number: int) -> InputError:
    """Return the error for a `header`, on line `line_number`, whose length differs from that of the rows."""
    return InputError(
        f"The header of {detector.label} ({', '.join(header)[:200]}) has {len(header)} names over "
        f"{detector.column_count} columns. Fix the header, or pass --skip-rows {line_number} to ignore it."
    )


def _get_id_syntax(field: str) -> frozenset[str]:
    """Return the punctuation in `field` that is typical of ids, and "00" if it has a number of several digits."""
    return frozenset(re.findall(r"[/:.@%]|00", re.sub(r"\d", "0", field)))


def _has_field(text: str, field: str) -> bool:
    """Return whether `field` occurs in `text` between delimiters or quotes."""
    # The substring test avoids the slower regular expression for most fields.
    return field in text and bool(re.search(rf'(?<![^\s,;|"\x01\x02]){re.escape(field)}(?![^\s,;|"\x01\x02])', text))


def _mask_digits(field: str) -> str:
    """Replace each digit sequence in `field` with 0, so that ids such as node1 and node23 compare equal."""
    return re.sub(r"\d+", "0", field)
