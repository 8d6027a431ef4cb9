# @package _global_
defaults:
  - imagenetlt_proco
optimizer:
  lr: 0.2
  weight_decay: 1.0e-4
