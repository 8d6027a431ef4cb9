"""The base class of the built-in step-wise methods, with their options for a pretrained backbone."""

from torch.nn.modules.batchnorm import _BatchNorm

from cmo_bench.methods.base import LoadFeatures, Method, MethodContext
from cmo_bench.methods.probe import fit_model_head


class FineTuningMethod(Method):
    """Applies `method.head_init` and `method.freeze_batch_norm`, which arrive in the context.

    A subclass that overrides `initialize_model` or `start_epoch` must call the inherited one.
    """

    def __init__(self, context: MethodContext) -> None:
        super().__init__(context)
        self.head_init, self.freeze_batch_norm = context.head_init, context.freeze_batch_norm

    def initialize_model(self, load_features: LoadFeatures, seed: int) -> float:
        if self.head_init == "probe":
            temperature = fit_model_head(self.model, load_features, seed)
            for parameter in self.model.head.parameters():
                parameter.div_(temperature)
        return 1.0

    def start_epoch(self, epoch: int) -> None:
        if self.freeze_batch_norm:
            for module in self.model.modules():  # auxiliary modules have no pretrained statistics to keep
                if isinstance(module, _BatchNorm):
                    module.eval()
