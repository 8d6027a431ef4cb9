defaults:
  - cmo
background: weighted
