"""The implementations that distfactor is compared with: other libraries' solvers, and baselines written with SciPy."""
