# @package _global_
loss:
  diversity: 0.2
  temperature_spread: 0.02
trainer:
  batch_size: 256
