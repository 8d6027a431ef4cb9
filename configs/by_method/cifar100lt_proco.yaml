# @package _global_
optimizer:
  lr: 0.3
  weight_decay: 2.0e-4
schedule:
  gamma: 0.1
trainer:
  batch_size: 256
