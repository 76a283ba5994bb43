"""The input and the output of the function that builds a page."""

from dataclasses import dataclass, field
from typing import Any

from werkzeug.datastructures import MultiDict

from ...results.published_run import Run
from ..model import (
    Listing,
)
from ..source import Source
from ..views import ResultView

Arguments = MultiDict[str, str]


@dataclass(frozen=True)
class Scope:
    """The run and the step that a request selects. Both are None for a single result."""

    source: Source
    run: Run | None
    step: str | None

    @property
    def view(self) -> ResultView:
        return self.source.get_view(self.run, self.step)


@dataclass
class Page:
    """A page that `template` renders with `values`, followed by `listings`."""

    template: str
    title: str
    statistics: dict[str, Any] = field(default_factory=dict)
    listings: list[Listing] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
