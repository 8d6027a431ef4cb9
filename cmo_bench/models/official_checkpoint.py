"""Convert a state dict of the official CMO code to the layout of `Classifier`."""

from typing import Any

from torch import Tensor

from cmo_bench.errors import UserError, format_truncated_list
from cmo_bench.models.classifier import Classifier
from cmo_bench.models.heads import CosineHead
from cmo_bench.models.staged_resnet import StagedResNet

HEAD_NAMES = ("linear", "fc")  # on CIFAR, and on ImageNet and iNaturalist


def load_official_weights(model: Classifier, checkpoint: Any) -> None:
    """Load `checkpoint` into `model`. Raises `UserError` listing the mismatched keys and shapes."""
    weights = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise UserError("it has no state_dict of tensors, so the official code did not write it.")
    if not isinstance(model.backbone, StagedResNet) or model.experts > 1:
        raise UserError("the official code has only single ResNets, such as model=resnet32 or model=resnet50.")
    weights = {str(key).removeprefix("module."): value for key, value in weights.items()}
    head_weights = _pop_head_weights(weights, model)

    backbone_state = model.backbone.state_dict()
    # Older versions of torch did not store num_batches_tracked.
    backbone_keys = {
        key.removeprefix("shared.").removeprefix("branches.0."): key
        for key in backbone_state
        if "num_batches" not in key
    }
    weights = {key: value for key, value in weights.items() if "num_batches" not in key}
    differences = {
        "it lacks": [name for name in backbone_keys if name not in weights],
        "it also has": [name for name in weights if name not in backbone_keys],
        "it has": [
            f"{name} of shape {list(value.shape)} for {list(backbone_state[backbone_keys[name]].shape)}"
            for name, value in weights.items()
            if name in backbone_keys and value.shape != backbone_state[backbone_keys[name]].shape
        ],
    }
    if mismatches := [f"{prefix} {format_truncated_list(keys, 2)}" for prefix, keys in differences.items() if keys]:
        raise UserError(f"{'; '.join(mismatches)}. Set model= to the backbone that it was trained with.")
    if head_weights["weight"].shape != model.head.weight.shape:
        raise UserError(f"its head takes {head_weights['weight'].shape[2]} features, not {model.head.weight.shape[2]}.")
    model.backbone.load_state_dict(backbone_state | {backbone_keys[name]: value for name, value in weights.items()})
    model.head.load_state_dict(head_weights)


def _pop_head_weights(weights: dict[str, Tensor], model: Classifier) -> dict[str, Tensor]:
    name = next((name for name in HEAD_NAMES if f"{name}.weight" in weights), None)
    if name is None or weights[f"{name}.weight"].ndim != 2:
        raise UserError("it has no head named linear or fc.")
    weight, bias = weights.pop(f"{name}.weight"), weights.pop(f"{name}.bias", None)
    if bias is None and not isinstance(model.head, CosineHead):
        raise UserError("it has a cosine head, and the settings a linear one. Add loss=ldam or model.head=cosine.")
    if bias is not None and isinstance(model.head, CosineHead):
        raise UserError(
            "it has a linear head, and the settings a cosine one. Set loss= to the loss that it was trained with."
        )
    head_weights = {"weight": weight.T[None]} if bias is None else {"weight": weight[None], "bias": bias.view(1, 1, -1)}
    if (class_count := head_weights["weight"].shape[1]) != model.head.weight.shape[1]:
        raise UserError(f"it has {class_count} classes, and the dataset {model.head.weight.shape[1]}. Set dataset=.")
    return head_weights
