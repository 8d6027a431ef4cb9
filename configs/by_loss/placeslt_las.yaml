# @package _global_
loss:
  head_smoothing: 0.4
  tail_smoothing: 0.1
