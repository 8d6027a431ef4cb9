"""Triton kernels for training the CIFAR ResNet-32. The entry point is `fused_resnet32`."""
