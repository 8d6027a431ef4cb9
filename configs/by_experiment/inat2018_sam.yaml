# @package _global_
defaults:
  - imagenetlt_sam
optimizer:
  lr: 0.1
  weight_decay: 1.0e-4
transform:
  jitter: 0.4
