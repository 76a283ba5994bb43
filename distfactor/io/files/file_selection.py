"""Name-based rules that separate data files from hidden, metadata, log and temporary files."""

import fnmatch
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from ...runtime.progress import log

# The reasons for skipping a file, as they appear in the log.
HIDDEN = "hidden"
METADATA = "metadata"
LOG_FILE = "log"
TEMPORARY = "temporary"
DUPLICATE_LINK = "duplicate link"

_METADATA_SUFFIX = re.compile(r"(\.crc|\.md|\.json|_\$folder\$)$")
_DOCUMENTATION_NAME = re.compile(r"^(readme(?:[._-].*)?|(?:licen[cs]e|copying|citation)(?:\.txt)?)$", re.IGNORECASE)
# Dask names its CSV parts 0.part, 1.part, so .part denotes an incomplete download only after another extension.
_TEMPORARY_SUFFIX = re.compile(
    r"(~|\._COPYING_|\.(?:tmp|temp|bak|orig|swp|partial|inprogress|filepart|crdownload))$"
    r"|\.(?:csv|tsv|txt|parquet|gz|bz2|xz)(\.part)$",
    re.IGNORECASE,
)
_ROTATED_LOG_PATTERN = re.compile(r"(.*\.log)[-._]\d[^/]*")
_MAX_LOGGED_NAMES = 3  # the maximum number of file names logged for each skip reason


def find_skipped_files(relative_paths: Collection[str], pattern: str) -> dict[str, str]:
    """Map each of `relative_paths` that is not a data file to the reason for skipping it.

    Args:
        relative_paths: The file paths, relative to the directory that was listed.
        pattern: The glob, relative to the same directory; empty if the input is the directory itself.
    """
    components = pattern.split("/")
    skipped = {path: reason for path in relative_paths if (reason := _get_skip_reason(path, components))}
    # A log such as edges.log is a data file if a rotated copy such as edges.log.1 is selected.
    selected_paths = (path for path in relative_paths if path not in skipped)
    current_logs = {match[1] for path in selected_paths if (match := _ROTATED_LOG_PATTERN.fullmatch(path))}
    return {path: reason for path, reason in skipped.items() if path not in current_logs}


def log_skipped_files(label: str, skipped: Mapping[str, str]) -> None:
    """Log a one-line summary of the `skipped` files of the input `label`, as a warning if any may contain rows."""
    names_by_reason = defaultdict(list)
    for path, reason in skipped.items():
        names_by_reason[reason].append(_get_logged_name(path, reason))
    reason_summaries = []
    for reason, names in sorted(names_by_reason.items()):
        distinct_names = list(dict.fromkeys(names))
        examples = ", ".join(distinct_names[:_MAX_LOGGED_NAMES])
        if len(distinct_names) > _MAX_LOGGED_NAMES:
            examples += ", …"
        reason_summaries.append(f"{len(names):,} {reason} ({examples})")
    if reason_summaries:
        level = logging.INFO if set(names_by_reason) <= {HIDDEN, METADATA} else logging.WARNING
        log.log(level, "Skipped files in %s: %s.", label, "; ".join(reason_summaries))


def _get_logged_name(path: str, reason: str) -> str:
    """Return the name of the skipped file `path` or, if `reason` applies to a directory above it, that directory's."""
    components = path.split("/")
    for index in reversed(range(len(components))):
        if reason == HIDDEN and _is_hidden(components[index], []):
            return components[index] + "/" * (index + 1 < len(components))
        if reason == TEMPORARY and _TEMPORARY_SUFFIX.search(components[index]):
            return "/".join(components[index:])
    return components[-1]


def _get_skip_reason(path: str, patterns: list[str]) -> str | None:
    """Return the reason for skipping `path`, or None. `patterns` are the components of the input's glob."""
    *directories, name = path.split("/")
    for component in (*directories, name):
        if _is_hidden(component, patterns):
            return HIDDEN
    for directory in directories:
        if "=" not in directory and _has_unrequested_suffix(directory, _TEMPORARY_SUFFIX, patterns):
            return TEMPORARY
    if _has_unrequested_suffix(name, _TEMPORARY_SUFFIX, patterns):
        return TEMPORARY
    if any(_has_unrequested_suffix(name, pattern, patterns) for pattern in (_METADATA_SUFFIX, _DOCUMENTATION_NAME)):
        return METADATA
    # A pattern of wildcards alone, such as * or *.*, does not request a log file explicitly.
    is_requested = re.search(r"[^*?.]", patterns[-1]) and fnmatch.fnmatchcase(name, patterns[-1])
    return LOG_FILE if name.endswith(".log") and not is_requested else None


def _is_hidden(name: str, patterns: list[str]) -> bool:
    """Return whether `name` starts with `.` or `_`, unless a pattern with the same first character matches `name`."""
    if not (name.startswith(".") or (name.startswith("_") and "=" not in name)):
        return False
    return not any(pattern[:1] == name[0] and fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _has_unrequested_suffix(name: str, suffixes: re.Pattern[str], patterns: list[str]) -> bool:
    """Return whether `name` ends with one of `suffixes`, unless a pattern that contains the suffix matches `name`."""
    if not (match := suffixes.search(name)):
        return False
    suffix = match[match.lastindex or 0]
    return not any(suffix in pattern and fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
