"""Freezing checked requests in their folders and starting them: in Slurm's queue, or in turn here."""
