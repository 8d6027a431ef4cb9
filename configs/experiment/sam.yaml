# @package _global_
# LDAM-DRW with sharpness-aware minimization (Rangwani et al. 2022).
defaults:
  - override /loss: ldam
  - override /reweight: drw
  - override /augmentation: none
optimizer:
  sam_radius: 0.8
