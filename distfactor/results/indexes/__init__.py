"""Indexes of a result's node tables, with which a query reads a few blocks instead of every row."""
