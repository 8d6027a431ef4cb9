# Later entries win over earlier ones, and the command line wins over all.
defaults:
  - _self_
  - model: resnet32
  - schedule: step
  - transform: basic
  - reweight: none
  - sampler: power
  - augmentation: cmo
  - dataset: cifar100lt
  - loss: ce
  - optional by_loss: ${dataset}_${loss}
  - optimizer: sgd
  - method: supervised
  - optional by_method: ${dataset}_${method}
  - experiment: null
  - optional by_experiment: ${dataset}_${experiment}

seed: 0
out: runs
source: null  # a finished run to start from

dataset:
  root: ???
  imbalance_factor: null
  imbalance_profile: null
  split_seed: null
  holdout: null
  holdout_version: 1
  many_above: 100
  few_below: 20

model:
  head: linear
  scale: 30.0  # of a cosine or normalized head's logits
  experts: 1

# Points in time are fractions of the total step count.
schedule:
  warmup: 0.025
  warmup_stairs: 5
  milestones: [0.8, 0.9]
  gamma: 0.1
  late_start: 1.0
  late_factor: 1.0

transform:
  size: 224
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  flip: true
  pad: null
  rotation: null
  min_crop_area: null
  jitter: null

optimizer:
  lr: 0.1
  momentum: 0.9
  weight_decay: 2.0e-4
  nesterov: false
  muon_lr: 0.0  # above 0, Muon trains the convolutions
  betas: [0.9, 0.999]  # AdamW only
  parameter_groups: []
  sam_radius: 0.0  # above 0, every step is sharpness-aware
  sam_later_radii: []

trainer:
  epochs: 200
  batch_size: 128
  drop_last: false
  tune: all
  eval_every: 10
  device: auto
  precision: auto
  compile: auto
  kernels: auto
  workers: auto

# Values that a recipe passes to an option, if that option is selected. They cannot be overridden on the command line.
recipe:
  mix_start: 0.02
  mix_stop: 0.985
  mixup_alpha: 1.0
  drw_start: 0.8
  ldam_max_margin: 0.5
  pretrained: false
  has_presets: false  # whether configs/presets/ applies without method=probe
