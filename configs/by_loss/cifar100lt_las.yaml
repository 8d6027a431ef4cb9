# @package _global_
loss:
  head_smoothing: {by_imbalance_factor: {100: 0.4, 50: 0.3, 10: 0.2}}
  tail_smoothing: {by_imbalance_factor: {100: 0.1, 50: 0.0, 10: 0.0}}
