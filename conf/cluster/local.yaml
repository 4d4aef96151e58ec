# This machine: a laptop, a workstation, or a compute node that you already hold.
scheduler: local
