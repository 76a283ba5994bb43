"""Plot functions. Each returns a Matplotlib figure, which a notebook displays and `savefig` writes to a file."""

from .plots.change import change
from .plots.density import adjacency
from .plots.loadings import loadings
from .plots.pairs import pairs
from .plots.spectra import cross_validation, localization, mixing, scree
from .plots.trees import dendrogram
from .plots.walks import sweep, times

__all__ = [
    "adjacency",
    "change",
    "cross_validation",
    "dendrogram",
    "loadings",
    "localization",
    "mixing",
    "pairs",
    "scree",
    "sweep",
    "times",
]
