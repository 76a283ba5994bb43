"""Row and partition filters."""
