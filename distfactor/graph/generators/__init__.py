"""Random graph generators."""
