# @package _global_
# GLMC (Du et al. 2023), with its constants for ImageNet-LT and iNaturalist.
defaults:
  - override /augmentation: none
  - override /loss: ce
  - override /schedule: cosine
method:
  _target_: cmo_bench.methods.glmc.GLMC
  sampling_exponent: 0.2
  label_exponent: 1.0
  consistency_weight: 10.0
  projection_size: 256
