"""Reads TOML, and validates its tables against keyword arguments, with errors that name the line and the key."""

import difflib
import re
import tomllib
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from ...errors import InputError, MissingInputError
from ...options import Option
from ...storage.location import Location

_MAX_JOB_FILE_BYTES = 1_000_000
_SCALAR_TYPES = (bool, int, float, str, typing.Literal)


@dataclass(frozen=True)
class TOMLTable:
    """A table of a TOML file, with the source text and key path from which error messages get line numbers."""

    file: Location
    text: str  # the source text of the entire file
    key_path: tuple[str, ...]  # the keys that lead from the root to this table
    values: dict[str, Any]

    @classmethod
    def from_file(cls, file: Location) -> TOMLTable:
        """Parse the job `file`, and return its root table."""
        if not file.fs.isfile(file.path):
            raise InputError(f"The job file {file} does not exist. Check the path.")
        if file.fs.size(file.path) > _MAX_JOB_FILE_BYTES:
            raise InputError(f"{file} exceeds the 1 MB limit for a job file. Move long lists of seeds to a table.")
        try:
            text = file.fs.cat_file(file.path).decode("utf-8-sig")
            return cls(file, text, (), tomllib.loads(text))
        except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
            raise InputError(f"{file} is not valid UTF-8 TOML: {error}.") from None

    def get_table(self, key: str) -> TOMLTable:
        """Return the nested table under `key`, or an empty table if `key` is absent."""
        key_path = (*self.key_path, key)
        values = self.values.get(key, {})
        if not isinstance(values, dict):
            header = "steps.NAME" if key_path == ("steps",) else ".".join(key_path)
            self.raise_input_error(key, f"Expected a table with the header [{header}].")
        return replace(self, key_path=key_path, values=values)

    def validate_values(self, options: Mapping[str, Option]) -> dict[str, Any]:
        """Return a copy of the values, after checking for unknown keys, wrong types and missing required `options`."""
        self.check_keys(options)
        for name, option in options.items():
            if name in self.values:
                with self.annotate_errors(name):
                    _check_value_type(option, self.values[name])
            elif option.required:
                self.raise_input_error(None, f"The key {name} is required.")
        return dict(self.values)

    def check_keys(self, allowed_keys: Collection[str]) -> None:
        """Raise `InputError` if the table has a key that is not in `allowed_keys`."""
        for key in self.values:
            if key not in allowed_keys:
                self.raise_input_error(key, f"Unknown key. {suggest_name(key, allowed_keys, 'keys')}")

    @contextmanager
    def annotate_errors(self, key: str | None = None) -> Iterator[None]:
        """Prefix an `InputError` with the file position of `key`, by default the first key that its message names."""
        try:
            yield
        except MissingInputError:
            raise
        except InputError as error:
            tokens = re.split(r"[\s,=]+", str(error))
            mentioned_key = next((token for token in tokens if token in self.values), None)
            self.raise_input_error(key or mentioned_key, str(error))

    def raise_input_error(self, key: str | None, message: str) -> NoReturn:
        """Raise `InputError` with `message`, prefixed with the position of `key`, or of the table if `key` is None."""
        key_path = self.key_path if key is None else (*self.key_path, key)
        if not key_path:
            raise InputError(f"{self.file}: {message}") from None
        line_number = _find_line_number(self.text, key_path)
        position = f"{self.file}, line {line_number}" if line_number else str(self.file)
        raise InputError(f"{position}: {'.'.join(key_path)}: {message}") from None


def suggest_name(name: str, valid_names: Collection[str], plural_noun: str) -> str:
    """Return a sentence that suggests the `difflib` match for `name` in `valid_names`, or else lists `valid_names`."""
    matches = difflib.get_close_matches(name.lower(), valid_names, 1)
    return f"Did you mean {matches[0]}?" if matches else f"The {plural_noun} are: {', '.join(valid_names)}."


def _check_value_type(option: Option, value: Any) -> None:
    """Raise `InputError` unless `value` has a type that `option` accepts and that TOML can represent.

    `Option.check` alone accepts any value if the annotation includes a class, such as an array or a DataFrame.
    """
    types_by_origin = {typing.get_origin(annotation) or annotation: annotation for annotation in option.alternatives}
    list_type = next((types_by_origin[origin] for origin in (Sequence, list, tuple) if origin in types_by_origin), None)
    if isinstance(value, list) and list_type:
        element_option = replace(option, alternatives=typing.get_args(list_type)[:1])
        for element in value:
            _check_value_type(element_option, element)
        return
    accepts_table = dict in types_by_origin or Mapping in types_by_origin
    if Any in types_by_origin or (isinstance(value, dict) and accepts_table):
        return
    scalar_types = tuple(annotation for origin, annotation in types_by_origin.items() if origin in _SCALAR_TYPES)
    if not scalar_types:
        raise InputError(f"{option.name} must be a {'list, in [brackets]' if list_type else 'table'}, not {value!r}.")
    replace(option, alternatives=scalar_types).check(value)


def _find_line_number(text: str, key_path: tuple[str, ...]) -> int | None:
    """Return the line of the TOML `text` that defines `key_path`, or None if it cannot be determined.

    `tomllib` records no positions, so this searches for the shortest prefix of `text` in which the key exists.
    """
    lines = text.split("\n")
    for line_number, line in enumerate(lines, 1):
        if key_path[-1] in line:
            for suffix in ("", "]"):  # the value may be a list that continues on later lines
                with suppress(tomllib.TOMLDecodeError, KeyError, TypeError):
                    value: Any = tomllib.loads("\n".join([*lines[:line_number], suffix]))
                    for key in key_path:
                        value = value[key]
                    return line_number
    return None
