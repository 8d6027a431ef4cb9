# @package _global_
# A few thousand photos. This is the SGD recipe, which the files in presets/ override where they apply.
dataset:
  split_seed: 0
  holdout: 0.2
  holdout_version: 2
schedule:
  warmup: 0.1
transform:
  min_crop_area: 0.35
  jitter: 0
  resize_mode: squash
  interpolation: bilinear
  crop_fraction: 0.875
  max_value: auto
optimizer:
  lr: 0.08
  weight_decay: 1.0e-4
trainer:
  epochs: 15
  batch_size: 32
  eval_every: 5
recipe:
  mix_start: 0.05
  mix_stop: 0.9
  pretrained: true
  has_presets: true
