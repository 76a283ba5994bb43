"""Checks that input which parses as an edge list is one, and that it has the kind that it declares."""
