defaults:
  - mixup
foreground: none
operation: cutout
alpha: null
