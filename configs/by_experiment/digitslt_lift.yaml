# @package _global_
trainer:
  batch_size: 128
