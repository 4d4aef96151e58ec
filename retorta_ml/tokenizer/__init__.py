"""The refit: growing a vocabulary on the user's text."""
