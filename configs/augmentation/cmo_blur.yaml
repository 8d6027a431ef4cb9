defaults:
  - cmo
operation: blur
alpha: null
