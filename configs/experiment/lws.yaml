# @package _global_
# One scale per class on the frozen model of source=RUN, with class-balanced sampling.
defaults:
  - _second_stage
  - override /augmentation: ros
  - override /schedule: cosine
trainer:
  tune: scales
  epochs: 5
