# @package _global_
trainer:
  epochs: 20
  batch_size: 128
