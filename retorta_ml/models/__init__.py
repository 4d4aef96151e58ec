"""Finding, loading, running and saving Hugging Face models."""
