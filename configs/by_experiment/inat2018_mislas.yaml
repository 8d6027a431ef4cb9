# @package _global_
optimizer:
  weight_decay: 1.0e-4
trainer:
  batch_size: 256
