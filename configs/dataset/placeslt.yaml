# @package _global_
# LADE's recipe (Hong et al. 2021), with the transforms and the mixing interval of ImageNet-LT.
defaults:
  - override /model: resnet152
dataset:
  root: data/places365
schedule:
  warmup: 0.0
  milestones: [0.333333, 0.666666]  # epochs 10 and 20
transform:
  min_crop_area: 0.08
  jitter: 0.4
optimizer:
  weight_decay: 5.0e-4
  parameter_groups: [{pattern: model.backbone.*, lr_scale: 0.01}]
trainer:
  epochs: 30
recipe:
  mix_start: 0.04
  mix_stop: 0.97
  pretrained: true
  resnet152_weights: IMAGENET1K_V1  # V2 is stronger than the weights of the published figures
