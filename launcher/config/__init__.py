"""The typed config: its schema, and how YAML files and the command line fill it."""
