"""Choosing the partitions, memory and method that a request fits in."""
