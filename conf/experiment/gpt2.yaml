# @package _global_
# An experiment states only what differs from the defaults:
#   python -m launcher experiment=gpt2
defaults:
  - override /job: distill

job:
  teacher: openai-community/gpt2
  student: distilbert/distilgpt2
train:
  epochs: 2
