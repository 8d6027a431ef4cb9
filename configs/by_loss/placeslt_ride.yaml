# @package _global_
optimizer:
  parameter_groups: [{pattern: model.backbone.shared.*, lr_scale: 0.01}]  # the experts are not pretrained
