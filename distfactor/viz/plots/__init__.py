"""Matplotlib plots, in one module for each kind of result.

The second paragraph of each public function's docstring is the caption of its figure in the report.
"""
