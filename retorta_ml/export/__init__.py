"""From a run's result to a folder that needs nothing but transformers."""
