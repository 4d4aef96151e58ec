"""Downloading from the Hugging Face hub, on the login node, so that a job needs no network."""
