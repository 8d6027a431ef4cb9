# @package _global_
# LIFT (Shi et al. 2024): adapters and a new head on a frozen ViT.
defaults:
  - override /method: supervised
  - override /model: timm
  - override /loss: bsce
  - override /augmentation: none
  - override /optimizer: sgd
  - override /schedule: cosine
method:
  head_init: probe
model:
  name: vit_small_patch14_dinov2.lvd142m
  adapter_width: auto
  head: normalized
  scale: 25.0
transform:
  size: 224
optimizer:
  lr: 0.01
  momentum: 0.9
  weight_decay: 5.0e-4
schedule:
  warmup: 0.0
trainer:
  epochs: 10
recipe:
  pretrained: true
