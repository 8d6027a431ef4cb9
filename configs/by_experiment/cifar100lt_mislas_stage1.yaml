# @package _global_
schedule:
  gamma: 0.1
