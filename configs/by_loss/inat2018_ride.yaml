# @package _global_
loss:
  diversity: 0.2
  temperature_spread: 0.015
optimizer:
  lr: 0.2
schedule:
  warmup: 0.05
  milestones: [0.6, 0.8]
trainer:
  epochs: 100
  batch_size: 512
recipe:
  mix_start: 0.04
  mix_stop: 0.97
