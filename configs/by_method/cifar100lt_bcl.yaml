# @package _global_
optimizer:
  lr: 0.15
  weight_decay: 5.0e-4
schedule:
  gamma: 0.1
trainer:
  batch_size: 256
