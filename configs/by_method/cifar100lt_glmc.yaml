# @package _global_
# The published runs also have model.width=64 and dataset.split_seed=3407.
method:
  sampling_exponent: {by_imbalance_factor: {100: 0.0, 50: 0.2, 10: 0.2}}
  label_exponent: 1.2
  consistency_weight: {by_imbalance_factor: {100: 4.0, 50: 6.0, 10: 4.0}}
  projection_size: 128
schedule:
  warmup: 0.0
optimizer:
  lr: 0.01
  weight_decay: 5.0e-3
trainer:
  batch_size: 64
