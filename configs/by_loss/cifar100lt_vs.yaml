# @package _global_
# The paper's tuned values.
loss:
  gamma: 0.05
  tau: 0.75
