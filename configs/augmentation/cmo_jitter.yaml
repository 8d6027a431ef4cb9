defaults:
  - cmo
operation: jitter
alpha: null
