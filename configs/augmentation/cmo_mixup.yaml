defaults:
  - cmo
operation: blend
