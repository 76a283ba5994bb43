"""Parsing and validation of job files, and resolution of their inputs."""
