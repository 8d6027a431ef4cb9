# @package _global_
# The published runs also have model=resnext50.
transform:
  kind: blur
  jitter: 0.4
schedule:
  warmup: 0.0917  # 11 epochs
  warmup_stairs: 11
optimizer:
  weight_decay: 1.0e-4
trainer:
  epochs: 120
  batch_size: 128
