"""Losses for long-tailed training. All take mixed labels and class weights through a `Target`."""

from cmo_bench.losses.balanced_softmax import BalancedSoftmax
from cmo_bench.losses.base import CrossEntropy, Loss
from cmo_bench.losses.focal import Focal
from cmo_bench.losses.influence_balanced import InfluenceBalanced
from cmo_bench.losses.label_aware_smoothing import LabelAwareSmoothing
from cmo_bench.losses.ldam import LDAM
from cmo_bench.losses.ride import RIDE
from cmo_bench.losses.target import Target, build_target, class_balanced_weights
from cmo_bench.losses.vector_scaling import VectorScaling

__all__ = [
    "LDAM",
    "RIDE",
    "BalancedSoftmax",
    "CrossEntropy",
    "Focal",
    "InfluenceBalanced",
    "LabelAwareSmoothing",
    "Loss",
    "Target",
    "VectorScaling",
    "build_target",
    "class_balanced_weights",
]
