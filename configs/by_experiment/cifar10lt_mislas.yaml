# @package _global_
# The recipe of CIFAR-100-LT.
defaults:
  - cifar100lt_mislas
