defaults:
  - mixup
operation: remix
alpha: 1.0
