"""Plots, HTML views and the report. They use only summaries and samples, so they work for graphs of any size."""

from . import plot as plot
