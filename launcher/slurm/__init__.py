"""Slurm: its tools, its limits, and the scripts that it is given."""
