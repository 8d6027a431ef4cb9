# @package _global_
# The constants for CIFAR. The files in by_method/ complete each benchmark's recipe.
defaults:
  - override /transform: autoaugment
  - override /augmentation: none
  - override /loss: bsce
method:
  _target_: cmo_bench.methods.proco.ProCo
  classification_weight: 1.0
  contrastive_weight: 1.0
  temperature: 0.1
  hidden_size: 512
  projection_size: 128
  view_transform: simclr
trainer:
  drop_last: true
