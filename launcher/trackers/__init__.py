"""Sending runs to a tracker of experiments, from a machine that can reach it. See docs/trackers.md."""
