# @package _global_
optimizer:
  weight_decay: 5.0e-4
trainer:
  batch_size: 256
