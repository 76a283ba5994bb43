"""The communities of each granularity: choosing a partition, and building a tree above it."""
