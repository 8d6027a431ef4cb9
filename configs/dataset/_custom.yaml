# @package _global_
# The base of a YAML with a custom reader. Once the data is read, the transform keys of the other storage are unset.
defaults:
  - _fine_tuning
  - override /model: timm
  - override /schedule: cosine
dataset:
  root: null
  holdout: null
  holdout_version: 1
transform:
  pad: 4
  rotation: 0
