"""Access to the reference values for sparse PCA."""

import json

import pandas as pd
import pytest

from tests.spca.data import SYNTHETIC_DATASETS, compute_covariance, generate_synthetic_data


class SparsePCAReference:
    """Reference values from the R packages euspca and elasticnet, scikit-learn, enumeration and conic solvers."""

    def __init__(self, directory):
        self.directory = directory

    def read_json(self, name):
        return json.loads((self.directory / f"{name}.json").read_text())

    def read_table(self, name):
        return pd.read_csv(self.directory / f"{name}.csv")

    def load_covariance(self, name):
        """Return the covariance matrix of the synthetic or stored dataset `name`."""
        if name in SYNTHETIC_DATASETS:
            return compute_covariance(generate_synthetic_data(name))
        return self.read_table(name).to_numpy()


@pytest.fixture(scope="session")
def spca_reference(reference_data_directory):
    return SparsePCAReference(reference_data_directory / "reference" / "sparse-pca")
