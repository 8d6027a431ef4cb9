# @package _global_
defaults:
  - imagenetlt_bcl
optimizer:
  lr: 0.2
  weight_decay: 1.0e-4
trainer:
  epochs: 100
