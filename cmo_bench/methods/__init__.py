"""Methods, which define the views, the auxiliary modules and the forward pass of a training step."""

from cmo_bench.methods.base import ForegroundSpec, Method, MethodContext, ViewSpec
from cmo_bench.methods.batch import Batch, View
from cmo_bench.methods.probe import Probe
from cmo_bench.methods.supervised import Supervised

__all__ = ["Batch", "ForegroundSpec", "Method", "MethodContext", "Probe", "Supervised", "View", "ViewSpec"]
