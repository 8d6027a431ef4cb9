# @package _global_
dataset:
  root: null
  imbalance_factor: 20
  imbalance_profile: exponential
  split_seed: 0
transform:
  size: 16
  mean: [0.3, 0.3, 0.3]
  std: [0.3, 0.3, 0.3]
  flip: false
  pad: 1
  rotation: 0
optimizer:
  lr: 0.05
trainer:
  epochs: 40
  batch_size: 32
schedule:
  warmup: 0.1
recipe:
  mix_start: 0.05
  mix_stop: 0.95
