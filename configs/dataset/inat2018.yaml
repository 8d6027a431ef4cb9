# @package _global_
defaults:
  - override /model: resnet50
dataset:
  root: data/inat2018
  few_below: 21  # the published groups count a class of exactly 20 images as few
schedule:
  milestones: [0.375, 0.8]
transform:
  mean: [0.466, 0.471, 0.380]
  std: [0.195, 0.194, 0.192]
  min_crop_area: 0.08
  jitter: 0
trainer:
  batch_size: 256
