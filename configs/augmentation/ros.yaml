defaults:
  - none
background: weighted
