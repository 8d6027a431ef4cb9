# @package _global_
# The first stage of MiSLAS (Zhong et al. 2021): Mixup in every step. Its run is the source of experiment=mislas.
defaults:
  - override /loss: ce
  - override /augmentation: mixup
