"""Readings of the machine that a job landed on."""
