"""Where a run executes: on this machine or on Slurm."""
