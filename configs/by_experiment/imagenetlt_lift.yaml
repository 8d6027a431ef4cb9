# @package _global_
transform:
  jitter: 0
