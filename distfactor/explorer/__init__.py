"""The explorer: a local, read-only web application for a result or a job's output."""
