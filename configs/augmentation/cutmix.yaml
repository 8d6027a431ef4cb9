defaults:
  - cmo
foreground: permuted
patches: 1
