"""The readers of the file formats other than Parquet and delimited text, and the choice among all of them."""
