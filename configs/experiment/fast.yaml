# @package _global_
# A 40-epoch recipe, tuned on the validation set of CIFAR-100-LT. See docs/results.md.
defaults:
  - override /loss: bsce
  - override /schedule: cosine
trainer:
  epochs: 40
  eval_every: 40
schedule:
  warmup: 0.03
optimizer:
  weight_decay: 1.0e-3
  nesterov: true
  muon_lr: 0.04
recipe:
  mix_start: 0.05
  mix_stop: 0.9
