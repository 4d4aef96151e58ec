"""From the user's files to examples, and from examples to tokens. Nothing here imports torch."""
