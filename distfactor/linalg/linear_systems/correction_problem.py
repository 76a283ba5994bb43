"""The interface between iterative refinement and the solvers that compute its corrections."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._typing import Array
from ...engine import Tall
from ...runtime.progress import Progress
from ...runtime.stages import estimate_convergence
from .dirichlet_system import DirichletSystem

ResidualTarget = Callable[[Array], Array]  # maps the max norm of each solution to the max norm allowed for its residual

EPS = float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class CorrectionProblem:
    """One step of iterative refinement: `system @ correction = b`, and its stopping criteria.

    Arrays have one element for each column.
    """

    system: DirichletSystem
    b: Tall  # the residual of the current solution
    b_norms: Array  # the max norms of `b`
    solution_norms: Array  # the max norms of the current solution
    target: ResidualTarget
    last_pass: int  # the value of `session.passes` at which the solver must stop
    checkpoint_key: Any
    progress: Progress

    def compute_tolerances(self, correction_norms: Array) -> Array:
        """Return the residual norms to reach with a correction whose max norms are `correction_norms`."""
        targets = self.target(np.maximum(self.solution_norms, correction_norms))
        # Below the rounding error of the correction, a recursively updated residual diverges from the true residual.
        return np.maximum(0.7 * targets, EPS * correction_norms / 4)

    def report_progress(self, residual_norms: Array, tolerances: Array) -> None:
        """Show the pass count and the largest of `residual_norms`, which must decrease to `tolerances`."""
        fraction = estimate_convergence(residual_norms.max(), tolerances.max(), self.b_norms.max())
        self.progress.update(f"pass {self.b.session.passes}, largest residual {residual_norms.max():.1e}", fraction)

    def has_passes_remaining(self) -> bool:
        return self.b.session.passes < self.last_pass
