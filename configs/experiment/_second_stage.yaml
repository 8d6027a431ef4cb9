# @package _global_
# What cRT and LWS share (Kang et al. 2020).
schedule:
  warmup: 0.0
optimizer:
  lr: 0.2
  weight_decay: 5.0e-4
trainer:
  batch_size: 512
