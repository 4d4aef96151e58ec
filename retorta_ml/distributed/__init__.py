"""Training on several ranks. See docs/ranks.md."""
