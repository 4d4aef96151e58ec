# Have a model answer a file of prompts.
name: generate
