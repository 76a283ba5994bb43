"""scikit-learn estimators that wrap distfactor's functions, and forward parameters to options of the same name."""

from .components import EUSPCA, SparsePCA
from .hierarchy import HVSP
from .spectral import SVD, VSP

__all__ = ["EUSPCA", "HVSP", "SVD", "VSP", "SparsePCA"]
