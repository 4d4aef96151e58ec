"""lm-evaluation-harness, an optional extra. Importing these modules imports neither it nor torch."""
