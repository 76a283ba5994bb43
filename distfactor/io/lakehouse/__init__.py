"""Snapshots of Delta Lake and Apache Iceberg tables."""
