"""The hypothesis test of Berthet and Rigollet (2013) for the presence of a sparse component."""

import functools
import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ..engine import TaskExecutor
from ..errors import DistfactorWarning, InputError
from ..options import check_fraction, check_integer, check_positive, validate_options
from .cardinality.deflation import SIZE_LIMITS
from .covariance.base import Covariance
from .data.data_table import Block
from .data.dataset import open_dataset, to_data_table
from .null_distribution import (
    DetectionStatistic,
    StatisticName,
    compute_off_diagonal_bound,
    detection_thresholds,
    draw_gaussian_covariance,
    draw_permuted_covariance,
    simulate_null_statistics,
)

NullName = Literal["permutation", "conditional", "gaussian", "threshold"]

# Branch and bound has no time limit here, since an early stop would invalidate the test, so its size limit is lower.
_STATISTIC_SIZE_LIMITS = {**SIZE_LIMITS, "exact": 200}


@dataclass(frozen=True)
class Detection:
    """The outcome of the test for a sparse component.

    Attributes:
        detected: Whether the null hypothesis of no component is rejected at `level`.
        p_value: The Monte Carlo p-value, or None for a closed-form threshold.
        statistic: The variance with the allowed number of non-zeros, divided by the noise variance.
        threshold: The critical value that the statistic must exceed.
        level: The significance level.
        null: The null model that was used.
        features: The features of the component with the largest variance found.
        null_statistics: The statistic of each null draw.
    """

    detected: bool
    p_value: float | None
    statistic: float
    threshold: float
    level: float
    null: NullName
    features: list[Any]
    null_statistics: np.ndarray = field(repr=False)


@validate_options
def detect_sparse_component(
    data: Any,
    *,
    nonzeros: int,
    null: NullName | None = None,
    statistic: StatisticName = "search",
    level: float = 0.05,
    draws: int = 199,
    noise_variance: float | None = None,
    covariance: bool | None = None,
    samples: int | None = None,
    center: bool = True,
    scale: bool = False,
    random_state: int = 0,
) -> Detection:
    """Test whether a component on at most `nonzeros` columns has more variance than expected from independent noise.

    Args:
        data: As for `sparse_pca`.
        nonzeros: The maximum number of non-zeros in the component. Choose it independently of the data.
        null: `permutation` shuffles each column and assumes only independent rows; it is the default for data.
            `conditional` simulates independent Gaussian columns that have the observed variances; it is the default
            for a covariance. `gaussian` gives every column noise_variance; it is the default for a covariance if
            noise_variance is set. `threshold` uses a conservative formula for the Gaussian model, at any size.
        statistic: `search` is the variance that `sparse_pca` finds, and `exact` the proven optimum.
            `mdp` and `sdp_l1` are upper bounds on the optimum.
        level: The significance level: the probability of a false positive.
        draws: The number of null statistics to simulate.
        noise_variance: The variance of every column for the `gaussian` and `threshold` nulls; 1 if not set.
        covariance: Whether `data` is a covariance or correlation matrix.
        samples: The sample size n of a covariance, whose divisor is assumed to be n − 1 (or n, if not centered).
        center: Subtract column means. Disable it only if they are known to be zero.
        scale: Use correlations, so that the test is invariant to the column variances.
        random_state: The random seed of the draws.
    """
    null = null or _choose_default_null(bool(covariance), noise_variance)
    noise_variance = 1.0 if noise_variance is None else noise_variance
    check_fraction("level", level)
    check_positive("noise_variance", noise_variance, allow_zero=False)
    if null != "threshold":
        check_integer(f"For level={level}, draws", draws, minimum=int(np.ceil(1 / level - 1 - 1e-9)))
    if covariance:
        check_integer("With covariance=True, samples (the row count of the data)", samples, minimum=2)
    if null == "permutation" and covariance:
        raise InputError("null='permutation' requires a data matrix. With covariance=True, pass null='conditional'.")
    if null == "threshold" and scale:
        raise InputError("null='threshold' is not valid for scaled data (scale=True). Pass null='permutation'.")

    column_limits: dict[str, int] = {name: limit for name, limit in _STATISTIC_SIZE_LIMITS.items() if name == statistic}
    with open_dataset(data, covariance, center, scale, random_state, column_limits, 1, nonzeros) as dataset:
        feature_count = dataset.covariance.size
        sample_count = dataset.covariance.sample_count or samples or 0
        degrees_of_freedom = sample_count - center
        if null in ("gaussian", "threshold") and not scale:
            _check_noise_variance(dataset.covariance, noise_variance, degrees_of_freedom)
        # The expected diagonal of the computed covariance under the Gaussian model.
        null_variance = 1.0 if scale else noise_variance * (1.0 if covariance else degrees_of_freedom / sample_count)
        mdp_threshold = null_variance * compute_off_diagonal_bound(degrees_of_freedom, feature_count, level)
        test_statistic = DetectionStatistic(statistic, nonzeros, (mdp_threshold,))
        observed_statistic, support = test_statistic.compute_value(dataset.covariance)
        observed_statistic /= null_variance
        features = dataset.get_column_names(support)
        variances = (
            dataset.covariance.variances.take_rows(np.arange(feature_count))[:, 0] if null == "conditional" else None
        )

    if null == "threshold":
        thresholds = detection_thresholds(
            samples=degrees_of_freedom, features=feature_count, nonzeros=nonzeros, level=level
        )
        threshold = thresholds.gauss if statistic in ("search", "exact") else thresholds.relax
        return Detection(
            observed_statistic > threshold, None, observed_statistic, threshold, level, null, features, np.empty(0)
        )

    executor = TaskExecutor()
    if null == "permutation":
        table = to_data_table(dataset.source)
        _check_draw_memory(4 * table.sum_over_blocks("block-bytes", _estimate_block_bytes), executor)
        draw_covariance = functools.partial(draw_permuted_covariance, center=center, scale=scale)
    else:
        table = None
        _check_draw_memory(24 * min(degrees_of_freedom, feature_count) * feature_count, executor)
        draw_covariance = functools.partial(
            draw_gaussian_covariance,
            degrees_of_freedom=degrees_of_freedom,
            size=feature_count,
            scale=scale,
            noise_variance=null_variance,
            variances=variances,
        )
    null_statistics = (
        simulate_null_statistics(executor, test_statistic, draw_covariance, table, draws, random_state) / null_variance
    )
    # A permutation preserves the variances up to rounding, and such ties must count against rejection.
    p_value = float(1 + np.sum(null_statistics >= observed_statistic * (1 - 1e-10))) / (draws + 1)
    threshold = float(np.sort(null_statistics)[-int(level * (draws + 1) + 1e-9)])
    return Detection(p_value <= level, p_value, observed_statistic, threshold, level, null, features, null_statistics)


def _choose_default_null(is_covariance: bool, noise_variance: float | None) -> NullName:
    """Return `permutation` for data; for a covariance, `gaussian` if `noise_variance` is set, else `conditional`."""
    if not is_covariance:
        return "permutation"
    return "conditional" if noise_variance is None else "gaussian"


def _estimate_block_bytes(block: Block) -> int:
    """Return the approximate size in bytes of a dense or CSR `block` with float64 values."""
    return 8 * block.size if isinstance(block, np.ndarray) else 16 * block.nnz + 8 * block.shape[0]


def _check_draw_memory(required_bytes: float, executor: TaskExecutor) -> None:
    """Raise `InputError` if one task of `executor` has less memory than the `required_bytes` of a null draw."""
    available_bytes = executor.resources.task_bytes
    if required_bytes > available_bytes:
        raise InputError(
            f"Each null draw needs about {required_bytes / 1e9:.1f} GB, but a worker thread has "
            f"{available_bytes / 1e9:.1f} GB. Test a sample of the rows or columns, or pass null='threshold', "
            "which needs no draws."
        )


def _check_noise_variance(covariance: Covariance, noise_variance: float, degrees_of_freedom: int) -> None:
    """Warn if the median column variance differs from `noise_variance`, which invalidates the Gaussian null."""
    sampled_columns = np.unique(np.linspace(0, covariance.size - 1, 101).astype(int))
    median_variance = float(np.median(covariance.variances.take_rows(sampled_columns)))
    if abs(median_variance / noise_variance - 1) > 0.1 + 3 / np.sqrt(degrees_of_freedom):
        warnings.warn(
            f"The median column variance is {median_variance:.3g}, but the test assumes "
            f"noise_variance={noise_variance:g}. Set noise_variance, or pass scale=True or "
            "null='permutation', which do not depend on it.",
            DistfactorWarning,
            stacklevel=3,
        )
