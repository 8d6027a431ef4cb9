# @package _global_
schedule:
  kind: cosine
  warmup: 0.0
optimizer:
  weight_decay: 5.0e-4
  parameter_groups:  # of the backbone, only the last block is trained
    - {pattern: model.backbone.branches.0.layer4.2.*}
    - {pattern: model.backbone.*, lr_scale: 0.0}
trainer:
  epochs: 90
  batch_size: 256
recipe:
  mixup_alpha: 0.2
