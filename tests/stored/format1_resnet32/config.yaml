dataset:
  kind: digitslt
  root: null
  imbalance_factor: 20.0
  split_seed: 0
  holdout: null
  many_above: 100
  few_below: 20
loss:
  kind: bsce
  _target_: cmo_bench.losses.BalancedSoftmax
model:
  kind: resnet32
  head: linear
  scale: 30.0
  experts: 1
  _target_: cmo_bench.models.resnet32.ResNet32
reweight:
  kind: none
  start: null
  beta: null
sampler:
  kind: power
  r: 1.0
  level: image
augmentation:
  kind: cmo
  background: shuffle
  foreground: weighted
  operation: paste
  prob: 0.5
  alpha: 1.0
  start: 0.05
  stop: 0.95
  patches: null
transform:
  kind: basic
  size: 16
  mean:
  - 0.3
  - 0.3
  - 0.3
  std:
  - 0.3
  - 0.3
  - 0.3
  flip: false
  pad: 1
  rotation: 0.0
  min_crop_area: null
  jitter: null
schedule:
  kind: step
  warmup: 0.1
  warmup_stairs: 5
  milestones:
  - 0.8
  - 0.9
  gamma: 0.1
  late_start: 1.0
  late_factor: 1.0
optimizer:
  lr: 0.05
  momentum: 0.9
  weight_decay: 0.0002
  nesterov: false
  muon_lr: 0.0
trainer:
  epochs: 6
  batch_size: 32
  tune: all
  eval_every: 10
  device: cpu
  precision: auto
  compile: auto
  workers: auto
experiment: null
seed: 0
source: null
out: runs
