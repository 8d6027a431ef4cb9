# @package _global_
# The second stage of MiSLAS (Zhong et al. 2021), on source=RUN from experiment=mislas_stage1.
defaults:
  - override /loss: las
  - override /sampler: class_cycle
  - override /augmentation: ros
  - override /schedule: cosine
schedule:
  warmup: 0.0
optimizer:
  lr: 0.1
  parameter_groups: [{pattern: model.head.*, lr_scale: 0.05}]
trainer:
  tune: head_and_scales
  epochs: 10
