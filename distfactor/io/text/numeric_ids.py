"""Text ids that denote integers without being canonical integers, such as R's 1e+05 for 100000."""

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError

NUMERIC_IDS_HINT = "Pass --numeric-ids to compare ids by value, or --no-numeric-ids to compare them as text."

_CANONICAL_INTEGER = r"^(0|-?[1-9]\d*)$"
_NUMBER = r"^[+-]?\d+(\.\d*)?([eE][+-]?\d{1,2})?$"
_SCIENTIFIC_NUMBER = r"^-?\d([.,]\d+)?[eE]\+?\d{1,2}$"
_INTEGER_LIST = r"^\[?\d+([,;| ] ?\d+)+\]?$"


def canonicalize_numbers(ids: pa.Array, label: str) -> pa.Array:
    """Rewrite each number among the strings `ids` as a canonical integer. `label` names their column."""
    is_rewritten = pc.and_not(pc.match_substring_regex(ids, _NUMBER), pc.match_substring_regex(ids, _CANONICAL_INTEGER))
    try:
        integers = ids.filter(is_rewritten).cast(pa.decimal256(76, 0))  # exact, unlike a float
    except pa.ArrowInvalid:
        raise InputError(f"The ids in {label} include fractions. Pass --no-numeric-ids to read them as text.") from None
    return pc.replace_with_mask(ids, is_rewritten, integers.cast(ids.type))


def check_integer_notation(ids: pa.Array, label: str) -> None:
    """Raise `InputError` if the strings `ids` are integers apart from some in scientific notation, or some lists.

    Such values may first occur far below the sample: R writes 99999 and 100001, but 1e+05.
    """
    other_ids = ids.filter(pc.invert(pc.match_substring_regex(ids, _CANONICAL_INTEGER)))
    if not len(other_ids):
        return
    example = other_ids[0].as_py()[:80]
    if pc.all(pc.match_substring_regex(other_ids, _SCIENTIFIC_NUMBER)).as_py():
        raise InputError(
            f"The ids in {label} are integers, but some are in scientific notation, such as {example}, and would be "
            f"separate nodes. {NUMERIC_IDS_HINT} If a spreadsheet has rounded them, export them again as text."
        )
    if pc.all(pc.match_substring_regex(other_ids, _INTEGER_LIST)).as_py():
        raise InputError(
            f"The ids in {label} are integers, but some are lists, such as {example!r}. Pass --format adjlist if "
            "each line has a node and its neighbours, or --no-numeric-ids if each such list is one id."
        )
