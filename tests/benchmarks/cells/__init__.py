"""The cells of the benchmark matrix. A cell compares distfactor with its peers on one feature, input and interface."""
