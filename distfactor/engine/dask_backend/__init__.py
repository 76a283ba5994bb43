"""All communication with a Dask cluster."""
