dataset:
  kind: folder
  root: /tmp/photos
  imbalance_factor: null
  split_seed: 0
  holdout: 0.2
  many_above: 100
  few_below: 20
loss:
  kind: ce
  _target_: cmo_bench.losses.CrossEntropy
model:
  kind: timm
  head: linear
  scale: 30.0
  experts: 1
  _target_: cmo_bench.models.timm_backbone.TimmBackbone
  name: test_resnet
  pretrained: false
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
  stop: 0.9
  patches: null
transform:
  kind: basic
  size: 32
  mean:
  - 0.485
  - 0.456
  - 0.406
  std:
  - 0.229
  - 0.224
  - 0.225
  flip: true
  pad: null
  rotation: null
  min_crop_area: 0.35
  jitter: 0.0
schedule:
  kind: cosine
  warmup: 0.1
  warmup_stairs: 5
  milestones:
  - 0.8
  - 0.9
  gamma: 0.1
  late_start: 1.0
  late_factor: 1.0
optimizer:
  lr: 0.02
  momentum: 0.9
  weight_decay: 0.0001
  nesterov: false
  muon_lr: 0.0
trainer:
  epochs: 8
  batch_size: 8
  tune: all
  eval_every: 5
  device: cpu
  precision: auto
  compile: auto
  workers: 0
experiment: null
seed: 0
source: null
out: runs
