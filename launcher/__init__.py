"""Retorta's launcher: it checks a request, freezes it, and runs it here or on Slurm.

`launcher.api` is public. Every other module may change between releases.
"""

__version__ = "0.2.0"
