# @package _global_
defaults:
  - override /model: resnet50
dataset:
  root: data/imagenet
schedule:
  warmup: 0.05
  milestones: [0.6, 0.8]
transform:
  min_crop_area: 0.08
  jitter: 0.4
trainer:
  epochs: 100
recipe:
  mix_start: 0.04
  mix_stop: 0.97
