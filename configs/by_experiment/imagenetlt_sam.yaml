# @package _global_
schedule:
  kind: cosine
  warmup: 0.0
optimizer:
  lr: 0.2
  sam_radius: 0.05
  sam_later_radii: [[0.0555, 0.1], [0.6666, 0.5]]  # epochs 5 and 60
trainer:
  epochs: 90
  batch_size: 256
recipe:
  ldam_max_margin: 0.3
  drw_start: 0.6666  # epoch 60
