"""The recursion that builds the tree, across the cluster and within one task."""
