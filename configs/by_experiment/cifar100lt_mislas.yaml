# @package _global_
optimizer:
  parameter_groups:
    - pattern: model.head.*
      lr_scale: {by_imbalance_factor: {100: 0.2, 50: 0.1, 10: 0.1}}
