"""Checking a cluster, from its login node to its GPUs."""
