"""Fitting a step into the memory of the node."""
