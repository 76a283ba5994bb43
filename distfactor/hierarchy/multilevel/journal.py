"""The checkpoint of a multilevel run: the partitions that its expensive steps returned, in order.

A run is deterministic, so a later one takes the same steps, and reads their results until the journal ends.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ...engine import TaskExecutor
from ...errors import DamagedFileError, DistfactorError
from ...runtime.progress import log
from ...storage.fingerprint import compute_fingerprint
from ...storage.location import Location
from ...storage.temporary_directory import is_resumable

_FORMAT_VERSION = 1
_FILENAME = "journal.json"


class Journal:
    """A list of JSON records in `directory`, with a cursor. Each record may have a file."""

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        self._records: list[Any] = []
        self._cursor = 0
        with suppress(FileNotFoundError, DamagedFileError, ValueError, KeyError):
            document = (directory / _FILENAME).read_json()
            if document["checksum"] == compute_fingerprint(document["records"]):
                self._records = document["records"]
                log.info("Resuming hvsp from its checkpoint.")

    @property
    def file(self) -> Location:
        """The location of the file of the record at the cursor."""
        return self._directory / f"step-{self._cursor}"

    def peek_record(self) -> Any:
        """Return the record at the cursor, or None at the end."""
        return self._records[self._cursor] if self._cursor < len(self._records) else None

    def skip_record(self) -> None:
        """Advance the cursor past an existing record."""
        self._cursor += 1

    def write_record(self, record: Any) -> None:
        """Replace the records from the cursor onwards by `record`, and advance the cursor."""
        self._records[self._cursor :] = [record]
        self._cursor += 1
        (self._directory / _FILENAME).write_json(
            {"records": self._records, "checksum": compute_fingerprint(self._records)}
        )


@contextmanager
def open_journal(executor: TaskExecutor, checkpoint_key: Any) -> Iterator[Journal | None]:
    """Yield the journal for `checkpoint_key`, or None without a work directory. It outlives an interrupted run."""
    if not is_resumable():
        yield None
        return
    directory = executor.create_temporary_directory("checkpoint", compute_fingerprint(_FORMAT_VERSION, checkpoint_key))
    should_keep = False
    try:
        yield Journal(directory)
    except BaseException as error:
        is_permanent = isinstance(error, DistfactorError) and not error.can_resume
        should_keep = not is_permanent and (directory / _FILENAME).exists()
        raise
    finally:
        if should_keep:
            directory.lease.release_for_resume()
        else:
            directory.lease.remove()
