defaults:
  - cmo
background: weighted
foreground: shuffle
