# @package _global_
# The published runs also have model=resnext50.
transform:
  kind: blur
schedule:
  warmup: 0.0815  # 11 epochs
  warmup_stairs: 11
trainer:
  epochs: 135
  batch_size: 120
