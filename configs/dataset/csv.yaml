# @package _global_
defaults:
  - _fine_tuning
  - override /model: timm
  - override /schedule: cosine
dataset:
  path_column: auto
  label_column: auto
  split_column: auto
  group_column: auto
  image_directory: auto
