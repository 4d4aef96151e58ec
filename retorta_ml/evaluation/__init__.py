"""How good a model is. Only `sums` needs torch. See docs/metrics.md."""
