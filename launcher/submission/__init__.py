"""Freezing checked requests in their folders, and starting or resuming them."""
