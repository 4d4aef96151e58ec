"""`--remote`: the same command, carried out over ssh by the Retorta that is set up on the cluster."""

from launcher.remote.command import main

__all__ = ["main"]
