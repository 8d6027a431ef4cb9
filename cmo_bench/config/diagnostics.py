"""Warnings about settings that are valid, but probably unintended."""

from collections.abc import Iterator

from cmo_bench.config.identity import get_effective_settings
from cmo_bench.config.overrides import Overrides
from cmo_bench.config.schema import Config, is_stepwise_key


def collect_config_warnings(overrides: Overrides, config: Config, has_predefined_splits: bool = False) -> Iterator[str]:
    settings = get_effective_settings(config, has_predefined_splits)
    unused_keys = [key for key, value in overrides.items() if key not in settings and value is not None]
    if config.sampler.is_custom and not config.augmentation.uses_sampler:
        unused_keys.append("sampler")
    if unused_keys:
        verb, pronoun = ("has", "it") if len(unused_keys) == 1 else ("have", "they")
        causes = format_controlling_settings(unused_keys, settings)
        yield f"{', '.join(unused_keys)} {verb} no effect with {causes}, so {pronoun} will be ignored."
    if config.loss["kind"] in ("bsce", "vs") and config.method["kind"] == "glmc":
        yield f"loss={config.loss['kind']} with method=glmc corrects the imbalance twice. Both apply."
    if config.loss["kind"] == "bsce" and (
        config.reweight.start is not None or config.augmentation.background == "weighted"
    ):
        yield "Balanced Softmax with re-weighting or a weighted background corrects the imbalance twice. Both apply."


def format_controlling_settings(unused_keys: list[str], settings: dict[str, object]) -> str:
    """Return, as overrides, the effective `settings` that make `unused_keys` unused."""
    controlling_keys = dict.fromkeys(_get_controlling_key(key, settings) for key in unused_keys)
    return " ".join(f"{key}={str(settings[key]).lower()}" for key in controlling_keys)


def _get_controlling_key(unused_key: str, settings: dict[str, object]) -> str:
    """Return the key whose value makes `unused_key` unused, which is usually its group."""
    key = unused_key.partition(".")[0]
    if "trainer.epochs" not in settings and (is_stepwise_key(unused_key) or unused_key == "model.adapter_width"):
        key = "method"
    elif key == "augmentation" or unused_key == "sampler" or (key == "sampler" and key not in settings):
        key = "augmentation.prob" if settings.get("augmentation.prob") == 0 else "augmentation"
    elif unused_key == "dataset.split_seed" and settings.get("dataset.holdout") == 0:
        key = "dataset.holdout"
    elif unused_key == "optimizer.sam_later_radii":
        key = "optimizer.sam_radius"
    elif unused_key == "transform.crop_fraction":
        key = "transform.resize_mode"
    elif unused_key in ("transform.mean", "transform.std") or (
        unused_key == "model.weights" and "model.pretrained" in settings
    ):
        key = "model.pretrained"
    return key if key in settings else "dataset"
