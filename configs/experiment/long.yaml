# @package _global_
# The paper's 400-epoch recipes.
defaults:
  - override /transform: strong
trainer:
  epochs: 400
schedule:
  warmup: 0.025
  warmup_stairs: 10
  milestones: [0.8, 0.9]
  gamma: 0.1
recipe:
  mix_start: 0.01
  mix_stop: 0.9925
