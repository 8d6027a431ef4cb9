# @package _global_
method:
  consistency_weight: 1.0
  projection_size: 128
optimizer:
  lr: 0.01
  weight_decay: 5.0e-3
