# @package _global_
dataset:
  root: data
  imbalance_factor: 100
  imbalance_profile: exponential
  split_seed: 0
schedule:
  gamma: 0.01
transform:
  size: 32
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.2010]
  pad: 4
  rotation: 0
