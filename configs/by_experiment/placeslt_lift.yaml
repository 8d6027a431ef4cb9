# @package _global_
transform:
  jitter: 0
optimizer:
  parameter_groups: []  # the adapters are in the backbone, and train at the full rate
