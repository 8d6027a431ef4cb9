# @package _global_
defaults:
  - _fine_tuning
  - override /model: timm
  - override /schedule: cosine
