# @package _global_
loss:
  gamma: 0.05
