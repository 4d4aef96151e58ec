"""A model as one file for llama.cpp and Ollama. Only `writing` needs torch. See docs/export.md."""
