"""The overall progress of a call, as a weighted sum over its stages. A nested call fills one stage of its parent."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Stage(NamedTuple):
    """One part of a call."""

    name: str
    weight: float  # its typical duration, relative to the other stages of the call; 0 omits the stage
    loops: tuple[str, ...] = ()  # the names of the `Progress` loops whose completion is that of this stage


class CallProgress:
    """The current stage of one call, and the completed fraction of the call, which never decreases."""

    def __init__(self, name: str, parent: CallProgress | None) -> None:
        self.name = name
        self.parent = parent
        self.stages: list[Stage] = []  # those that have started or may still start
        self.stage_index = -1
        self.fraction = 0.0
        self.step_count = 0  # the steps of an open-ended search in the current stage
        self._stage_bounds = (0.0, 0.0)  # the values of `fraction` at the start and the end of the current stage
        self._part_bounds = (0.0, 0.0)  # likewise for the current part of that stage
        self._fills_parent_stage = parent is not None and parent.enter_stage(name)

    @property
    def stage(self) -> Stage | None:
        """The current stage, or None before the first."""
        return self.stages[self.stage_index] if self.stage_index >= 0 else None

    def add_stages(self, stages: Sequence[Stage]) -> None:
        """Append those of `stages` that have a positive weight."""
        self.stages += [stage for stage in stages if stage.weight > 0]

    def enter_stage(self, name: str) -> bool:
        """Start the stage `name`, unless it is the current one. Returns False if it is unplanned or has ended.

        Stages that were skipped are dropped, and the later ones share their weight.
        """
        if self.stage and self.stage.name == name:
            return True
        next_index = self.stage_index + 1
        pending_names = [stage.name for stage in self.stages[next_index:]]
        if name not in pending_names:
            return False
        skipped_count = pending_names.index(name)
        start = self._stage_bounds[1]
        stages = self.stages[:next_index] + self.stages[next_index + skipped_count :]
        share = stages[next_index].weight / sum(stage.weight for stage in stages[next_index:])
        self.stages, self.stage_index, self.step_count = stages, next_index, 0
        self._stage_bounds = self._part_bounds = (start, start + (1 - start) * share)
        self.advance(0.0)
        return True

    def enter_part(self, index: int, part_count: int) -> None:
        """Start the part `index` of `part_count` equal parts of the current stage."""
        start, stop = self._stage_bounds
        part_size = (stop - start) / part_count
        self._part_bounds = (start + index * part_size, start + (index + 1) * part_size)
        self.advance(0.0)

    def advance(self, part_fraction: float) -> None:
        """Record that `part_fraction` of the current part, by default the whole stage, is complete."""
        start, stop = self._part_bounds
        self.fraction = max(self.fraction, start + (stop - start) * min(part_fraction, 1.0))
        if self.parent and self._fills_parent_stage:
            self.parent.advance(self.fraction)

    def get_stage_path(self) -> list[str]:
        """Return the name and the current stage of each call from the outermost to this one, without repeats."""
        names = [*(self.parent.get_stage_path() if self.parent else ()), self.name]
        return list(dict.fromkeys([*names, self.stage.name] if self.stage else names))


def estimate_convergence(residual: float, target: float, initial_residual: float = 1.0) -> float:
    """Return the completed fraction of a linearly converging iteration from `initial_residual` down to `target`."""
    if not 0 < target < initial_residual or not residual < initial_residual:  # also if a value is NaN
        return 0.0
    return math.log(max(residual, target) / initial_residual) / math.log(target / initial_residual)


def estimate_open_ended(work: float, typical_work: float) -> float:
    """Return the completed fraction of a search of unknown length. It is 0.75 after `typical_work`, and below 1."""
    return 1 - (typical_work / (typical_work + work)) ** 2
