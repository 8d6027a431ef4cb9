# @package _global_
schedule:
  kind: cosine
optimizer:
  lr: 0.02
  weight_decay: 1.0e-4
trainer:
  batch_size: 128
