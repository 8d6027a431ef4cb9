"""torchvision's ResNets, with one branch or with RIDE's expert branches."""

from pathlib import Path

from torch import nn
from torchvision import models

from cmo_bench.errors import UserError, format_error_summary
from cmo_bench.models.staged_resnet import EXPERT_WIDTH, Layers, StagedResNet
from cmo_bench.models.weights_file import load_weights_file, make_mismatch_error

SHARED_LAYER_NAMES = ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2")
BRANCH_STAGE_WIDTHS = {"layer3": 256, "layer4": 512}


class LargeResNet(StagedResNet):
    """A torchvision ResNet backbone that outputs feature maps [B, experts·D, h, w].

    Args:
        architecture: A torchvision model name, such as `resnet50`.
        pretrained: Whether to load `weights`.
        weights: A torchvision weights version or the path of a state dict.
        experts: The number of branches. Expert branches are narrower than the published network, so with
            more than one, only the shared stages are pretrained.
    """

    def __init__(
        self, *, architecture: str, pretrained: bool = False, weights: str = "DEFAULT", experts: int = 1
    ) -> None:
        if architecture not in models.list_models(include=["resnet*", "resnext*", "wide_resnet*"]):
            raise UserError(f"model.architecture={architecture} is not one of torchvision's ResNets.")
        network = _load_pretrained_network(architecture, weights) if pretrained else models.get_model(architecture)
        full_width_stages = {name: getattr(network, name) for name in BRANCH_STAGE_WIDTHS}
        branches = [full_width_stages] if experts == 1 else [_build_expert_stages(network) for _ in range(experts)]
        super().__init__({name: getattr(network, name) for name in SHARED_LAYER_NAMES}, branches)
        transform = models.get_model_weights(architecture).DEFAULT.transforms()  # all versions normalize alike
        self.normalization = (transform.mean, transform.std) if pretrained else None


def _load_pretrained_network(architecture: str, weights: str) -> models.ResNet:
    if Path(weights).suffix:
        network, state_dict = models.get_model(architecture), load_weights_file(weights)
        try:
            network.load_state_dict(
                {key: value for key, value in state_dict.items() if not key.startswith("fc.")}
                | network.fc.state_dict(prefix="fc.")
            )
        except RuntimeError as error:
            raise make_mismatch_error(weights, architecture, error) from None
        return network
    versions = models.get_model_weights(architecture).__members__
    if weights not in versions:
        raise UserError(f"torchvision's {architecture} has no model.weights={weights}. Use IMAGENET1K_V1.")
    try:
        return models.get_model(architecture, weights=versions[weights])
    except OSError as error:
        raise UserError(
            f"Cannot download the weights of {architecture}: {format_error_summary(error)}.\n"
            f"Download {versions[weights].url} and pass it as model.weights=FILE, or set model.pretrained=false."
        ) from None


def _build_expert_stages(network: models.ResNet) -> Layers:
    block_class = type(network.layer2[0])
    network.inplanes = 128 * block_class.expansion  # the output channels of the shared stages
    stages = {
        name: network._make_layer(block_class, int(width * EXPERT_WIDTH), len(getattr(network, name)), stride=2)
        for name, width in BRANCH_STAGE_WIDTHS.items()
    }
    for module in nn.ModuleDict(stages).modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return stages
