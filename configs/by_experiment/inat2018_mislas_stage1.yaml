# @package _global_
transform:
  jitter: 0.4
schedule:
  kind: cosine
  warmup: 0.0
optimizer:
  weight_decay: 1.0e-4
trainer:
  epochs: 200
  batch_size: 256
recipe:
  mixup_alpha: 0.2
