# @package _global_
# A new head on the frozen backbone of source=RUN, with class-balanced sampling.
defaults:
  - _second_stage
  - override /augmentation: ros
  - override /schedule: cosine
trainer:
  tune: head
  epochs: 10
