"""EUSPCA for any number of features: multiple starts on a working set of columns.

Restricted to a working set, the problem needs only those blocks of Σ and Σ². Two products then show whether any other
column violates the first-order conditions, and the largest violators are added until none remains. The notation is
that of `manifold_proximal`.
"""

import contextlib
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from ...errors import ConvergenceError, InputError
from ...runtime.progress import record_search_step
from ..covariance.base import Covariance, pad_columns
from ..covariance.screening import screen_features
from .full_gradient import GradientOperator
from .manifold_proximal import (
    STATIONARITY_TOLERANCE,
    EUSPCAProblem,
    FeasiblePoint,
    find_local_minimum,
    run_proximal_gradient,
)
from .restarts import build_replacement_starts, choose_group_size, sort_components_by_objective_term

INITIAL_ENTRY_COUNT = 30  # largest entries of each starting row that form the initial working set
MAX_FULL_PROBLEM_COLUMNS = 64  # maximum column count that is solved without a working set
MAX_WORKING_SET_COLUMNS = 4096  # maximum column count of the working set
MAX_CANDIDATE_MINIMA = 3  # number of lowest-objective points that are continued or checked for optimality
# Between MIN_STARTS and MAX_STARTS, the search stops once MIN_AGREEING_STARTS have reached the lowest minimum.
MIN_STARTS = 10
MAX_STARTS = 30
MIN_AGREEING_STARTS = 3
TRIAL_ITERATIONS = 200  # iterations for every start; those with the lowest objectives are continued
MAX_SCREENED_FEATURES = 64  # maximum features added to the working set by one screening
NEAR_VIOLATION_RATIO = 0.9  # |G + 2ΛB| / λ above which a column is likely to violate optimality in a later solve
_MAX_BATCHED_CHECK_COLUMNS = 100_000  # maximum column count at which all candidate minima share their passes


@dataclass(frozen=True)
class EUSPCASolution:
    """A local minimum in the units of the input."""

    columns: np.ndarray  # the sorted working set
    block: np.ndarray | None  # Σ on `columns`, if it was computed
    weights: np.ndarray  # V on `columns`, with rows by descending variance
    penalty: float
    objective: float
    stationarity: float
    iteration_count: int

    @property
    def nonzero_count(self) -> int:
        return int(np.count_nonzero(self.weights))


class TooDenseError(InputError):
    """The solution exceeds the maximum working set, or the requested maximum number of non-zeros."""


class EUSPCASolver:
    """A solver for a sequence of penalties, which reuses the eigenvectors, the working set and the last solution.

    Internally Σ is divided by its largest eigenvalue. A `start_count` of None selects the number of starts adaptively.
    """

    def __init__(
        self, covariance: Covariance, rank: int, start_count: int | None, max_iterations: int, random_state: int
    ) -> None:
        self._covariance = covariance
        self._max_iterations = max_iterations
        spectrum = covariance.compute_spectrum(rank)
        self._max_eigenvalue = float(spectrum.values[0])
        self.reference_penalty = float(spectrum.values[-1]) ** 1.5  # the scale at which loadings become sparse
        self._whitened_axes = spectrum.vectors @ np.diag(np.sqrt(self._max_eigenvalue / spectrum.values))
        self._is_adaptive = start_count is None
        start_count = start_count or MAX_STARTS
        generator = np.random.default_rng(random_state)
        self._rotations = [np.eye(rank)]
        if rank > 1:
            random_rotations = [
                np.linalg.qr(generator.standard_normal((rank, rank)))[0] for _ in range(start_count - 2)
            ]
            self._rotations = [self._whitened_axes.compute_varimax(), np.eye(rank), *random_rotations][:start_count]
        self._gradient_operator = GradientOperator(covariance, self._max_eigenvalue)
        self._columns = np.empty(0, np.int64)
        self._warm_starts = np.empty((0, rank, 0))  # the last solution, if any, on the working set
        # The scaled penalty of the last optimality check, and the largest |G + 2ΛB| outside the working set there.
        self._last_check: tuple[float, float] | None = None
        self._add_initial_columns()

    def solve(self, penalty: float, max_nonzeros: float = np.inf, use_all_starts: bool = True) -> EUSPCASolution:
        """Return the lowest local minimum at `penalty` from all starts or, without `use_all_starts`, the warm start.

        Raises `TooDenseError` as soon as an intermediate solution has more than `max_nonzeros` non-zeros.
        Without `use_all_starts`, the solution may be optimal only on the working set: see `check_solution`.
        """
        scaled_penalty = penalty / self._max_eigenvalue**1.5
        if not use_all_starts or len(self._columns) < self._covariance.size:
            # One start finds the relevant columns, so that the other starts are compared on the expanded working set.
            starts = self._warm_starts if len(self._warm_starts) else self._build_starts()[:1]
            lowest_minimum = self._solve_and_expand_working_set(
                starts, scaled_penalty, max_nonzeros, is_preliminary=True
            )
        if use_all_starts or lowest_minimum.stationarity > STATIONARITY_TOLERANCE:
            all_starts = [*self._warm_starts, *self._build_starts()]
            lowest_minimum = self._solve_and_expand_working_set(
                all_starts, scaled_penalty, max_nonzeros, is_preliminary=False
            )
        if use_all_starts:
            lowest_minimum = self._replace_last_ranked_components(lowest_minimum, scaled_penalty, max_nonzeros)

        order = np.argsort(np.linalg.norm(lowest_minimum.weights, axis=1), kind="stable")
        return EUSPCASolution(
            columns=self._columns,
            block=self._max_eigenvalue * self._block,
            weights=lowest_minimum.weights[order] / np.sqrt(self._max_eigenvalue),
            penalty=penalty,
            objective=self._max_eigenvalue * lowest_minimum.objective,
            stationarity=lowest_minimum.stationarity,
            iteration_count=lowest_minimum.iteration_count,
        )

    def set_warm_start(self, solution: EUSPCASolution) -> None:
        """Start the next `solve` from an earlier `solution`."""
        scaled_weights = solution.weights[None] * np.sqrt(self._max_eigenvalue)
        self._warm_starts = pad_columns(scaled_weights, solution.columns, self._columns)

    def check_solution(self, solution: EUSPCASolution) -> EUSPCASolution:
        """Return `solution` if it is optimal over all columns, and otherwise the local minimum reached from it."""
        self.set_warm_start(solution)
        self._last_check = None
        checked_solution = self.solve(solution.penalty, use_all_starts=False)
        return solution if len(checked_solution.columns) == len(solution.columns) else checked_solution

    def _build_starts(self) -> list[np.ndarray]:
        """Return each rotation of the whitened principal axes, restricted to the working set."""
        whitened_axes = self._whitened_axes.take_rows(self._columns)
        return [np.ascontiguousarray((whitened_axes @ rotation).T) for rotation in self._rotations]

    def _build_problem(self, penalty: float) -> EUSPCAProblem:
        return EUSPCAProblem(self._block, self._square_block, penalty)

    def _add_initial_columns(self) -> None:
        """Initialize the working set with the columns of the largest entries in the first two starts.

        The entry count increases until the first start has independent scores.
        """
        size = self._covariance.size
        entry_count = INITIAL_ENTRY_COUNT
        while size > MAX_FULL_PROBLEM_COLUMNS and entry_count < size:
            indices = [
                (self._whitened_axes @ rotation).find_largest_entries(entry_count)[0]
                for rotation in self._rotations[:2]
            ]
            self._add_columns(np.concatenate(indices))
            start = self._build_starts()[0]
            values = np.linalg.eigvalsh(start @ self._block @ start.T)
            if values[0] > 1e-6 * values[-1]:
                return
            entry_count *= 4
        self._add_columns(np.arange(size))

    def _add_columns(self, new_columns: np.ndarray) -> None:
        """Add `new_columns` to the working set, and recompute its blocks of Σ and Σ²."""
        columns = np.union1d(self._columns, new_columns)
        if len(columns) > MAX_WORKING_SET_COLUMNS:
            raise TooDenseError(
                f"The working set requires {len(columns):,} columns, which exceeds the limit of "
                f"{MAX_WORKING_SET_COLUMNS:,}. Increase penalty (try {self.reference_penalty:.3g}), "
                "or pass nonzero_share."
            )
        self._warm_starts = pad_columns(self._warm_starts, self._columns, columns)
        self._columns = columns
        self._block = self._covariance.compute_block(columns) / self._max_eigenvalue
        self._square_block = self._covariance.compute_square_block(columns) / self._max_eigenvalue**2

    def _solve_and_expand_working_set(
        self, starts: list[np.ndarray] | np.ndarray, penalty: float, max_nonzeros: float, is_preliminary: bool
    ) -> FeasiblePoint:
        """Return the lowest minimum from `starts`, expanding the working set until no column violates optimality.

        If `is_preliminary`, an unconverged point is accepted, and a failure falls back to all starts. The other columns
        are then not checked if `_is_violation_unlikely`.
        """
        while True:
            record_search_step(f"penalty {penalty:.3g}, among {len(self._columns):,} features", typical_step_count=6)
            problem = self._build_problem(penalty)
            minima = _select_lowest_minima(self._run_starts(problem, starts))
            if is_preliminary and not minima:
                starts = self._build_starts()
                is_preliminary = False
                continue
            if not is_preliminary:
                minima = [minimum for minimum in minima if minimum.stationarity <= STATIONARITY_TOLERANCE]
            if not minima:
                raise ConvergenceError(
                    f"EUSPCA did not converge in max_iterations={self._max_iterations:,}. Small penalties converge "
                    f"slowly, and loadings become sparse near penalty={self.reference_penalty / 10:.2g}. Increase "
                    "penalty or max_iterations, decrease rank, or pass scale=True if the column variances differ "
                    "by orders of magnitude."
                )
            lowest_minimum = minima[0]
            if np.count_nonzero(lowest_minimum.weights) > max_nonzeros:
                raise TooDenseError
            skips_check = is_preliminary and self._is_violation_unlikely(penalty)
            if skips_check or not len(violating_columns := self._find_violating_columns(minima, problem)):
                self._warm_starts = lowest_minimum.weights[None]
                return lowest_minimum
            old_columns = self._columns
            self._add_columns(violating_columns)
            starts = pad_columns(np.array([minimum.weights for minimum in minima]), old_columns, self._columns)

    def _replace_last_ranked_components(
        self, lowest_minimum: FeasiblePoint, penalty: float, max_nonzeros: float
    ) -> FeasiblePoint:
        """Replace the component with the highest objective term by a feature or group while the objective decreases."""
        for _ in range(len(lowest_minimum.weights)):
            old_columns = self._columns
            weights = sort_components_by_objective_term(self._build_problem(penalty), lowest_minimum.weights)
            max_features = min(MAX_SCREENED_FEATURES, MAX_WORKING_SET_COLUMNS - len(old_columns))
            block = self._max_eigenvalue * self._block
            loadings = weights / np.linalg.norm(weights, axis=1, keepdims=True)
            screened_columns = screen_features(
                self._covariance, old_columns, block, loadings, choose_group_size(weights), max_features
            )
            if len(screened_columns):
                self._add_columns(screened_columns)
            problem = self._build_problem(penalty)
            starts = build_replacement_starts(problem, pad_columns(weights, old_columns, self._columns))
            trial_iterations = min(TRIAL_ITERATIONS, self._max_iterations)
            trials = (run_proximal_gradient(problem, start, trial_iterations) for start in starts)
            threshold = lowest_minimum.objective - 1e-8 * abs(lowest_minimum.objective)
            previous_minimum = lowest_minimum
            if improved_starts := [trial.weights for trial in trials if trial and trial.objective < threshold]:
                with contextlib.suppress(ConvergenceError):  # `lowest_minimum` remains a valid local minimum
                    minimum = self._solve_and_expand_working_set(
                        improved_starts, penalty, max_nonzeros, is_preliminary=False
                    )
                    lowest_minimum = minimum if minimum.objective < threshold else lowest_minimum
            if lowest_minimum is previous_minimum:
                lowest_minimum = replace(
                    lowest_minimum, weights=pad_columns(lowest_minimum.weights, old_columns, self._columns)
                )
                break
        self._warm_starts = lowest_minimum.weights[None]
        return lowest_minimum

    def _run_starts(self, problem: EUSPCAProblem, starts: list[np.ndarray] | np.ndarray) -> list[FeasiblePoint]:
        """Return the local minima of `problem` that are reached from `starts`.

        Most starts converge within TRIAL_ITERATIONS. In adaptive mode, only the MAX_CANDIDATE_MINIMA
        unconverged starts with the lowest objectives are continued.
        """
        minima: list[FeasiblePoint] = []
        unconverged_starts: list[tuple[float, np.ndarray]] = []
        trial_iterations = min(TRIAL_ITERATIONS, self._max_iterations // 2 + 1)
        for start_count, start in enumerate(starts, 1):
            point = run_proximal_gradient(problem, start, trial_iterations)
            if point and point.converged:
                minima.append(point)
            else:
                unconverged_starts.append((point.objective, point.weights) if point else (np.inf, start))
            if self._is_adaptive and start_count >= MIN_STARTS and _count_lowest_minima(minima) >= MIN_AGREEING_STARTS:
                break
        unconverged_starts.sort(key=lambda pair: pair[0])
        for _, weights in unconverged_starts[: MAX_CANDIDATE_MINIMA if self._is_adaptive else None]:
            if point := find_local_minimum(problem, weights, max(1, self._max_iterations - trial_iterations)):
                minima.append(replace(point, iteration_count=trial_iterations + point.iteration_count))
        return minima

    def _is_violation_unlikely(self, penalty: float) -> bool:
        """Return whether the last check's gradient outside the working set predicts no near violation at `penalty`.

        The prediction lets the gradient grow by the factor by which the penalty has changed, in either direction.
        """
        if self._last_check is None:
            return False
        checked_penalty, max_gradient = self._last_check
        growth_factor = max(penalty / checked_penalty, checked_penalty / penalty)
        return growth_factor * max_gradient <= NEAR_VIOLATION_RATIO * penalty

    def _find_violating_columns(self, minima: list[FeasiblePoint], problem: EUSPCAProblem) -> np.ndarray:
        """Return the columns outside the working set where |G + 2ΛB| most exceeds λ for any of `minima`."""
        column_count = len(self._columns)
        if column_count == self._covariance.size:
            return np.empty(0, np.int64)
        # Batching saves passes but stores more vectors, so it is limited to _MAX_BATCHED_CHECK_COLUMNS columns.
        is_batched = self._covariance.size <= _MAX_BATCHED_CHECK_COLUMNS
        batches = [minima] if is_batched else [[minimum] for minimum in minima]
        batch_entries = [self._find_largest_gradients(batch) for batch in batches]
        features, values = map(np.hstack, zip(*batch_entries, strict=True))
        magnitudes = np.abs(values) * 2
        is_outside = ~np.isin(features, self._columns)
        tolerance = problem.compute_tolerance(problem.compute_gradient(minima[0].weights))
        max_gradient = float(magnitudes[is_outside].max())
        self._last_check = (problem.penalty, max_gradient)
        if max_gradient <= problem.penalty + tolerance:
            return np.empty(0, np.int64)
        # Near violators are added too, since each expansion costs passes.
        is_candidate = (magnitudes > NEAR_VIOLATION_RATIO * problem.penalty) & is_outside
        ranked_features = features[is_candidate][np.argsort(-magnitudes[is_candidate], kind="stable")]
        first_occurrences = np.sort(np.unique(ranked_features, return_index=True)[1])
        return ranked_features[first_occurrences][: max(1, min(column_count, MAX_WORKING_SET_COLUMNS - column_count))]

    def _find_largest_gradients(self, minima: list[FeasiblePoint]) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and values of the largest entries in each row of (ΛV − VΣ)Σ = (G + 2ΛB) / 2."""
        weights = np.vstack([minimum.weights for minimum in minima])
        multipliers = scipy.linalg.block_diag(*[minimum.multipliers for minimum in minima])
        gradients = self._gradient_operator.compute_gradients(self._columns, weights, multipliers)
        return gradients.find_largest_entries(2 * len(self._columns))


def _count_lowest_minima(minima: list[FeasiblePoint]) -> int:
    """Return the number of `minima` that have the lowest objective, to a relative tolerance of 1e-8."""
    lowest_objective = min((minimum.objective for minimum in minima), default=0.0)
    return sum(minimum.objective <= lowest_objective + 1e-8 * abs(lowest_objective) for minimum in minima)


def _select_lowest_minima(minima: list[FeasiblePoint]) -> list[FeasiblePoint]:
    """Return up to MAX_CANDIDATE_MINIMA of `minima` with distinct objectives, converged first and then lowest first."""
    selected_minima: list[FeasiblePoint] = []
    for minimum in sorted(minima, key=lambda point: (not point.converged, point.objective)):
        if all(abs(minimum.objective - other.objective) > 1e-9 * abs(other.objective) for other in selected_minima):
            selected_minima.append(minimum)
    return selected_minima[:MAX_CANDIDATE_MINIMA]
