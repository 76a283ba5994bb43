"""Tables with a row for each node of a graph: users' tables in row order, node attributes, and degrees."""
