"""A backbone created by `timm.create_model`."""

from typing import Any, Literal

import timm
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from cmo_bench.errors import UserError, format_error_summary, format_suggestion
from cmo_bench.models.adapters import AdaptedBlock, compute_adapter_width
from cmo_bench.models.weights_file import load_weights_file, make_mismatch_error
from cmo_bench.validation import NonNegativeInt

# These arguments of timm.create_model would load weights that the run hash does not cover.
FACTORY_ARGUMENTS = {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay"}


class TimmBackbone(nn.Module):
    """A timm model without its classifier.

    Args:
        name: A timm model name, optionally with a pretrained tag.
        image_size: The input side length, for models with a fixed input size.
        pretrained: Whether to load pretrained weights.
        weights: The path of a weights file to load instead of timm's download.
        model_args: Constructor arguments from the config.json next to `weights`.
        pretrained_cfg: Preprocessing values from the same config.json.
        adapter_width: Above 0, freezes a ViT and adds adapters of this width. `auto` derives it from `class_count`.
        class_count: The number of classes.
    """

    network: Any

    supports_cuda_graph = False  # some architectures branch on Python random numbers

    def __init__(
        self,
        *,
        name: str,
        image_size: int,
        pretrained: bool = False,
        weights: str | None = None,
        model_args: dict[str, Any] | None = None,
        pretrained_cfg: dict[str, Any] | None = None,
        adapter_width: NonNegativeInt | Literal["auto"] = 0,
        class_count: int = 1,
    ) -> None:
        super().__init__()
        name = name.removeprefix("timm/")  # the Hugging Face Hub prefix
        tagged_names = timm.list_pretrained()
        if name not in tagged_names and name not in timm.list_models():
            raise UserError(
                f"timm has no model.name={name}. {format_suggestion(name, timm.list_models() + tagged_names)}"
            )
        config = timm.get_pretrained_cfg(name)
        if pretrained and not weights and not (config and config.has_weights):
            raise UserError(f"timm has no pretrained weights for {name}. Set model.pretrained=false.")
        options: dict[str, Any] = dict(model_args or {}, num_classes=0)
        if reserved_keys := sorted(options.keys() & FACTORY_ARGUMENTS):
            raise UserError(f"model_args cannot set {reserved_keys[0]}. Remove it from the model's config.json.")
        if config and config.fixed_input_size:
            options["img_size"] = image_size
        state_dict = load_weights_file(weights) if pretrained and weights else None
        try:
            if state_dict:
                options["pretrained_cfg_overlay"] = _make_weights_overlay(
                    state_dict, timm.create_model(name, **options)
                )
            self.network = timm.create_model(name, pretrained=pretrained, **options)
        except Exception as error:  # huggingface_hub raises many exception types
            if pretrained and weights:
                raise make_mismatch_error(weights, name, error) from None
            hint = " Check the network, or set model.pretrained=false." if pretrained else ""
            raise UserError(f"Cannot load {name}: {format_error_summary(error)}{hint}") from None
        preprocessing = self.network.pretrained_cfg | (pretrained_cfg or {})
        self.normalization = (preprocessing["mean"], preprocessing["std"]) if pretrained else None
        self.supports_batch_norm_fusion = isinstance(self.network, timm.models.ResNet)
        self.is_channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        if adapter_width:
            self._add_adapters(name, adapter_width, class_count)

    def _add_adapters(self, name: str, width: int | Literal["auto"], class_count: int) -> None:
        network = self.network
        if not isinstance(network, VisionTransformer) or any(type(block) is not Block for block in network.blocks):
            raise UserError(f"model.adapter_width needs a plain ViT, and {name} is not one. Use method=supervised.")
        if width == "auto":
            width = compute_adapter_width(class_count, len(network.blocks))
        network.requires_grad_(False)
        network.blocks = nn.Sequential(*(AdaptedBlock(block, network.embed_dim, width) for block in network.blocks))

    def forward(self, images: Tensor) -> Tensor:
        feature_maps = self.network.forward_features(images)
        return feature_maps.movedim(-1, 1) if self.is_channels_last else feature_maps

    def pool_features(self, feature_maps: Tensor) -> Tensor:
        return self.network.forward_head(feature_maps.movedim(1, -1) if self.is_channels_last else feature_maps)

    def get_token_layer(self) -> tuple[nn.Module, tuple[int, int]] | None:
        """For a plain ViT, return the last layer whose patch tokens reach the class token, and their grid shape."""
        network: Any = self.network
        if isinstance(self.network, VisionTransformer) and hasattr(network.blocks[-1], "norm1"):
            return network.blocks[-1].norm1, network.patch_embed.grid_size
        return None


def _make_weights_overlay(state_dict: dict[str, Tensor], headless_network: Any) -> dict[str, Any]:
    """Make timm load `state_dict` through the model's checkpoint filter, which resizes position embeddings.

    With the classifier removed and `num_classes` at 0, timm loads strictly, so that no layer stays random.
    """
    classifier = headless_network.pretrained_cfg.get("classifier") or ()
    head_names = {name.partition(".")[0] for name in ([classifier] if isinstance(classifier, str) else classifier)}
    backbone_keys = headless_network.state_dict().keys()
    state_dict = {
        key: value
        for key, value in state_dict.items()
        if key in backbone_keys or key.partition(".")[0] not in head_names
    }
    if not state_dict:  # timm would download the default weights instead
        raise ValueError("the file holds only a classifier.")
    return {"state_dict": state_dict, "source": None, "num_classes": 0, "label_offset": 0, "custom_load": False}
