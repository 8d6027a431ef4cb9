"""Mixers, which combine K input images into one training image and give each input's label a fraction."""

from cmo_bench.mixing.base import MixContext, Mixer, MixParams

__all__ = ["MixContext", "MixParams", "Mixer"]
