"""The test for a sparse component: its statistics, thresholds, level and power."""

import numpy as np
import pytest
import scipy.sparse
import scipy.stats

from distfactor import detect_sparse_component, detection_thresholds
from distfactor.errors import DistfactorWarning, InputError
from tests.spca.data import draw_supports, generate_sparse_rows


def generate_spiked_data(seed, spike_variance, row_count=200, column_count=30, nonzeros=3):
    """Generate unit noise plus a component of variance `spike_variance` on the first `nonzeros` columns."""
    generator = np.random.RandomState(seed)
    data = generator.standard_normal((row_count, column_count))
    data[:, :nonzeros] += np.sqrt(spike_variance / nonzeros) * generator.standard_normal(row_count)[:, None]
    return data


def test_detection_thresholds_match_reference_values(spca_reference):
    for case in spca_reference.read_json("detection")["thresholds"]:
        actual = detection_thresholds(samples=case["n"], features=case["p"], nonzeros=case["s"], level=case["level"])
        expected = case["tau_net"], case["tau_gauss"], case["tau_relax"]
        assert (actual.net, actual.gauss, actual.relax) == pytest.approx(expected, abs=1e-10)


def test_statistics_of_fixed_samples_match_reference_values(spca_reference):
    for case in spca_reference.read_json("detection")["fixed_samples"]["cases"]:
        data = generate_spiked_data(case["seed"], case["theta"])
        for statistic, key, tolerance in [("exact", "exact", 1e-5), ("sdp_l1", "sdp", 1e-5), ("mdp", "mdp", 1e-3)]:
            detection = detect_sparse_component(data, nonzeros=3, statistic=statistic, null="threshold", center=False)
            assert detection.statistic == pytest.approx(case[key], abs=tolerance)
            assert detection.detected == (case["theta"] == 3)
            assert detection.features == case["support"]


def test_simulated_quantile_and_power_match_reference_values(spca_reference):
    expected = spca_reference.read_json("detection")["simulation"]
    options = {"nonzeros": 3, "statistic": "exact", "center": False}
    threshold = detect_sparse_component(generate_spiked_data(0, 0), null="gaussian", draws=999, **options).threshold
    assert threshold == pytest.approx(expected["null_q95"]["exact"], abs=0.02)
    detections = [
        detect_sparse_component(generate_spiked_data(seed, expected["theta"]), null="threshold", **options)
        for seed in range(200)
    ]
    power = np.mean([detection.statistic > threshold for detection in detections])
    assert power == pytest.approx(expected["power_at_null_q95"]["exact"], abs=0.06)
    assert np.mean([detection.detected for detection in detections]) == pytest.approx(
        expected["power_at_formula"]["exact_tau_gauss"], abs=0.06
    )


NULL_MODELS = {
    "gaussian": (lambda rng: 5 + 2 * rng.standard_normal((12, 8)), {"null": "gaussian", "noise_variance": 4}),
    "wide": (lambda rng: rng.standard_normal((6, 8)) * np.arange(1, 9), {"null": "gaussian", "scale": True}),
    "covariance": (lambda rng: np.cov(rng.standard_normal((8, 12))), {"covariance": True, "samples": 12}),
    "unequal variances": (
        lambda rng: np.cov(rng.standard_normal((8, 12)) * np.linspace(2, 4, 8)[:, None]),
        {"covariance": True, "samples": 12},
    ),
    "counts": (lambda rng: rng.poisson(np.arange(1, 9), (30, 8)), {}),
}


@pytest.mark.parametrize("name", NULL_MODELS)
def test_false_positive_rate_matches_level(name):
    generate_input, options = NULL_MODELS[name]
    generator = np.random.default_rng(0)
    p_values = np.array(
        [
            detect_sparse_component(
                generate_input(generator), nonzeros=2, draws=9, level=0.1, random_state=seed, **options
            ).p_value
            for seed in range(150)
        ]
    )
    min_rejections, max_rejections = scipy.stats.binom.interval(0.995, 150, 0.1)
    assert min_rejections <= np.sum(p_values <= 0.1) <= max_rejections
    assert p_values.mean() == pytest.approx(0.55, abs=0.07)  # uniform on 0.1, …, 1, to three standard errors


@pytest.mark.parametrize("null", ["permutation", "conditional", "gaussian"])
def test_detection_finds_planted_component(null):
    detection = detect_sparse_component(generate_spiked_data(1, 1.0), nonzeros=3, null=null)
    assert (detection.detected, detection.p_value, detection.features) == (True, 1 / 200, [0, 1, 2])


def test_permutation_null_with_one_nonzero_has_p_value_one():
    assert detect_sparse_component(generate_spiked_data(0, 3), nonzeros=1, draws=19).p_value == 1


def test_detection_supports_wide_sparse_data():
    supports = draw_supports(2500, 1, 5)
    data = generate_sparse_rows(1000, 2500, 3, supports, 0.05, seed=0)
    detection = detect_sparse_component(data, nonzeros=5, draws=9, level=0.1)
    assert detection.detected and detection.features == supports[0].tolist()
    noise = scipy.sparse.random_array((300, 20), density=0.1, rng=0)
    sparse_statistics, dense_statistics = (
        detect_sparse_component(data, nonzeros=3, draws=99).null_statistics for data in (noise, noise.toarray())
    )
    assert scipy.stats.ks_2samp(sparse_statistics, dense_statistics).pvalue > 0.01


def test_detection_warns_about_mismatched_noise_variance():
    with pytest.warns(DistfactorWarning, match="noise_variance"):
        detect_sparse_component(3 * generate_spiked_data(0, 0), nonzeros=3, null="threshold")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": True}, "samples"),
        ({"covariance": True, "samples": 50, "null": "permutation"}, "requires a data matrix"),
        ({"null": "threshold", "scale": True}, "scaled"),
        ({"draws": 10}, "at least 19"),
        ({"level": 5}, "between 0 and 1"),
    ],
)
def test_detection_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        detect_sparse_component(np.eye(4), nonzeros=2, **options)
