# @package _global_
# The recipe in 20 epochs. It checks an implementation; it is too short to rank methods.
trainer:
  epochs: 20
schedule:
  warmup: 0.1
recipe:
  mix_start: 0.05
  mix_stop: 0.95
