"""Random access to a stored graph: a row's neighbours, a row's id, and the row of an id or a name."""
