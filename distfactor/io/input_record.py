"""The name and date of an input, which stores and results record so that a report can state them."""

import datetime
import re
from collections.abc import Sequence
from typing import TypedDict

from ..storage.filesystems.store_errors import redact_urls
from ..storage.location import Location
from .files.file_listing import FileListing, InputFile


class InputRecord(TypedDict):
    """The record `input` of a result's summary."""

    name: str
    modified: str | None  # the time of the newest file, in ISO 8601, if the file system reports it


def build_input_record(data: Location | FileListing, files: Sequence[InputFile] = ()) -> InputRecord:
    """Return the record of the input `data`, which consists of `files`."""
    if isinstance(data, FileListing):
        path = data.label
    else:
        path = data.path if data.is_local else data.fs.unstrip_protocol(data.path)
    modified = None
    if modified_time := max((file.modified_time or 0 for file in files), default=0):
        modified = datetime.datetime.fromtimestamp(modified_time, datetime.UTC).isoformat(timespec="seconds")
    return {"name": get_input_name(path), "modified": modified}


def get_input_name(path: str) -> str:
    """Return the last component of the path or URL `path`, without credentials, parameters, query or fragment.

    A pattern or a partition keeps the directory that it is in, as in edges/*.csv and events/day=2027-01-03.
    """
    if "://" in path:
        # A password may contain ";", and a query may contain "@", so the order of these steps matters.
        path = redact_urls(re.split(r"[?#]", path)[0]).partition(";")[0]
    components = path.rstrip("/").split("/")
    first_index = len(components) - 1
    while first_index and re.search(r"^$|[*?\[{=]", components[first_index]):
        first_index -= 1
    return "/".join(components[first_index:]).encode(errors="replace").decode()  # a file name need not be UTF-8
