# @package _global_
schedule:
  kind: cosine
optimizer:
  lr: 0.02
  weight_decay: 5.0e-4
