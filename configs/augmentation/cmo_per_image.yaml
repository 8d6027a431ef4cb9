defaults:
  - cmo
operation: paste_per_image
