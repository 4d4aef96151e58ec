"""What a step reads, its loss, and how it is judged."""
