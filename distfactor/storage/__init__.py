"""Files and directories on any fsspec file system."""
