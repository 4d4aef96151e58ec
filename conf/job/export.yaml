# @package _global_
# What `retorta export NAME` runs. Merging needs memory, but no GPU.
job:
  name: export
  fresh: true
device: cpu
time: 1h
# Nothing is trained, so the plan has no method to choose.
train: {lora_rank: 0, quantize: none, optimizer: adamw}
