"""The run folder, and what can be read from it."""
