# @package _global_
# What `retorta export NAME` runs. Merging needs memory, but no GPU.
job:
  name: export
  fresh: true
device: cpu
time: 1h
