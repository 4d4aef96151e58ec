"""A user's own program as a job: its command, its folder and its process."""
