"""Checking and planning a request before anything is written, with the types that a job's hooks are given."""
