"""Listing and selection of the files that an input path refers to."""
