"""What a step reads, its loss, and how it is judged."""

LOSS_BYTES = {"kl": 29, "reverse_kl": 29, "jsd": 37, "mse": 20}
"""The distillation losses, with their `Frozen.loss_bytes`. They stand here because the plan imports no torch."""
