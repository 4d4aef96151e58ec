"""What executes once a run starts: the supervisor and its worker."""
