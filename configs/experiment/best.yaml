# @package _global_
# The most accurate recipe of a search on the validation set of CIFAR-100-LT. See docs/results.md.
defaults:
  - fast
  - override /transform: autoaugment
  - override /augmentation: cmo_per_image
trainer:
  epochs: 120
optimizer:
  weight_decay: 2.5e-4
  muon_lr: 0.015
