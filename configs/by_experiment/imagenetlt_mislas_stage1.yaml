# @package _global_
schedule:
  kind: cosine
  warmup: 0.0
optimizer:
  weight_decay: 5.0e-4
trainer:
  epochs: 180
  batch_size: 256
recipe:
  mixup_alpha: 0.2
