"""The built-in jobs: a module for each, over packages for data, models, tokenizer, memory and training."""
