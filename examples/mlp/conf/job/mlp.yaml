# @package _global_
# Distil a wide MLP into a narrow one. jobs/mlp.py has the code, and the meaning of each `job.` key.
job:
  teacher_hidden: 5000
  student_hidden: 1500
data:
  train: data/train.parquet
  valid: data/validation.parquet
  test: data/test.parquet
  max_length: 50
train:
  lr: 1e-3
  epochs: 10
  batch_size: 16
  eval_steps: 5
  optimizer: adam
  precision: fp32
