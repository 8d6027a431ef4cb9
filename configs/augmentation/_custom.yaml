# @package augmentation
# The base of a YAML with a custom mixer: the sampling, probability and window of CMO.
defaults:
  - cmo@_global_.augmentation
alpha: null
