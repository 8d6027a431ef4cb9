"""The names of methods, datasets and settings as papers print them, and the file of `--labels`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from cmo_bench.errors import UserError
from cmo_bench.reporting.columns import format_value, get_setting
from cmo_bench.reporting.run_groups import RunGroup

OPTION_NAMES = {
    "dataset": {
        "cifar100lt": "CIFAR-100-LT",
        "cifar10lt": "CIFAR-10-LT",
        "digitslt": "Digits-LT",
        "imagenetlt": "ImageNet-LT",
        "inat2018": "iNaturalist 2018",
        "placeslt": "Places-LT",
        "folder": "Custom images",
        "csv": "Custom images (CSV)",
    },
    "method": {
        "supervised": "Supervised",
        "probe": "Probe",
        "bcl": "BCL",
        "proco": "ProCo",
        "glmc": "GLMC",
    },
    "loss": {
        "ce": "CE",
        "bsce": "Balanced Softmax",
        "focal": "Focal",
        "ib": "IB",
        "las": "LAS",
        "ldam": "LDAM",
        "ride": "RIDE",
        "vs": "VS",
    },
    "reweight": {"none": "None", "cb": "CB", "drw": "DRW"},
    "augmentation": {
        "none": "None",
        "cmo": "CMO",
        "cmo_back": "CMO-back",
        "cmo_minor": "CMO-minor",
        "cmo_blur": "CMO-blur",
        "cmo_jitter": "CMO-jitter",
        "cmo_mixup": "CMO-Mixup",
        "cmo_per_image": "CMO-per-image",
        "cutmix": "CutMix",
        "cutout": "Cutout",
        "mixup": "Mixup",
        "remix": "Remix",
        "ros": "ROS",
    },
    "model": {
        "resnet18": "ResNet-18",
        "resnet32": "ResNet-32",
        "resnet50": "ResNet-50",
        "resnet152": "ResNet-152",
        "resnext50": "ResNeXt-50",
        "wide_resnet50": "Wide ResNet-50",
    },
    "optimizer": {"sgd": "SGD", "adamw": "AdamW"},
    "dataset.imbalance_profile": {"step": "step imbalance", "exponential": "exponential imbalance"},
}
KEY_TITLES = {
    "dataset.imbalance_factor": "Imbalance factor",
    "dataset.imbalance_profile": "Profile",
    "dataset.split_seed": "Split seed",
    "sampler.level": "Sampler level",
    "sampler.r": "Sampler exponent r",
    "optimizer.lr": "Learning rate",
    "optimizer.muon_lr": "Muon learning rate",
    "optimizer.sam_radius": "SAM radius",
    "optimizer.weight_decay": "Weight decay",
    "trainer.epochs": "Epochs",
    "trainer.batch_size": "Batch size",
}
SETTING_TEMPLATES = {
    "dataset.imbalance_factor": "IF {}",
    "trainer.epochs": "{} epochs",
    "transform": "{} transform",
    "schedule": "{} schedule",
    "sampler": "{} sampler",
    "imported": "imported {}",
    "experiment": "{} recipe",
    **dict.fromkeys(("dataset", "model", "model.name", "optimizer", "dataset.imbalance_profile"), "{}"),
    "trainer.precision": "{}",
}
SECOND_STAGE_NAMES = {"head": "cRT", "scales": "LWS", "head_and_scales": "MiSLAS"}
CORRECTION_NAMES = {"logit_adjust": "LA", "tau_norm": "τ-norm"}
# The loss and the augmentation that a method's name implies. For other names, they are ce and none.
IMPLIED_LOSSES = {"BCL": "bsce", "ProCo": "bsce", "LIFT": "bsce", "MiSLAS": "las"}
IMPLIED_AUGMENTATIONS = {"MiSLAS stage 1": "mixup", **dict.fromkeys(SECOND_STAGE_NAMES.values(), "ros")}
METHOD_NAME_KEYS = ("method", "loss", "reweight", "augmentation", "trainer.tune", "correction")
METHOD_NAME_EXPERIMENTS = ("none", "crt", "lws", "mislas", "mislas_stage1", "lift", "sam")
LABELS_EXAMPLE = 'Write one NAME: LABEL per line, such as "CE + CMO: Ours" or "loss=my_loss: My loss".'


@dataclass(frozen=True)
class Labels:
    """A user's replacements, by default display name or by KEY=VALUE."""

    replacements: Mapping[str, str] = field(default_factory=dict)
    used_names: set[str] = field(default_factory=set)

    @classmethod
    def from_file(cls, path: Path) -> "Labels":
        try:  # as nodes, which keep duplicate keys and the text of values such as No or 1.10
            root = yaml.compose(path.read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            cause = f"invalid YAML at line {mark.line + 1}" if mark else "not UTF-8 text"
            raise UserError(f"{path} is {cause}. Quote a label that has : or #.\n{LABELS_EXAMPLE}") from None
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} is not a YAML mapping.\n{LABELS_EXAMPLE}")
        replacements: dict[str, str] = {}
        for name_node, label_node in root.value:
            location = f"{path}, line {name_node.start_mark.line + 1}"
            if not all(isinstance(node.value, str) and node.value.strip() for node in (name_node, label_node)):
                raise UserError(f"{location}: the label is empty or is not text. Quote it.\n{LABELS_EXAMPLE}")
            name, label = _normalize_name(name_node.value), " ".join(label_node.value.split())
            if replacements.setdefault(name, label) != label:
                raise UserError(f"{location}: {name_node.value} already has the label {replacements[name]}.")
        return cls(replacements)

    def get_label(self, name: str, default: str | None = None) -> str:
        """Return the replacement of `name`, or else `default`, or else `name`."""
        if self.replacements and (normalized_name := _normalize_name(name)) in self.replacements:
            self.used_names.add(normalized_name)
            return self.replacements[normalized_name]
        return name if default is None else default

    def find_unused_names(self) -> list[str]:
        return [name for name in self.replacements if name not in self.used_names]

    def format_key(self, key: str) -> str:
        return self.get_label(key, KEY_TITLES.get(key, key if "." in key else key.capitalize()))

    def format_option(self, key: str, value: Any) -> str:
        """Return the display name of a setting's value. A custom option keeps its own name."""
        text = format_value(value)
        return self.get_label(f"{key}={text}", self.get_label(OPTION_NAMES.get(key, {}).get(text, text)))

    def format_setting(self, key: str, value: Any, is_key_ambiguous: bool = False) -> str:
        """Format a setting for the parentheses after a method's name, as in "CE (r=2, 400 epochs)"."""
        if key in SETTING_TEMPLATES:
            text = SETTING_TEMPLATES[key].format(self.format_option(key, value))
        else:
            text = f"{key if is_key_ambiguous else key.rpartition('.')[2]}={format_value(value)}"
        return self.get_label(f"{key}={format_value(value)}", "1 epoch" if text == "1 epochs" else text)


def _normalize_name(name: str) -> str:
    return re.sub(r" ?([+=]) ?", r"\1", " ".join(name.split())).replace("+", " + ")


def select_inherited_keys(group: RunGroup, keys: Collection[str]) -> set[str]:
    """Return the keys whose value `group` shares with its source run. Only for these does its column describe both."""
    return {key for key in keys if group.source and get_setting(group, key) == get_setting(group.source, key)}


def format_method_name(group: RunGroup, labels: Labels, hidden_keys: Collection[str] = ()) -> str:
    """Return a name such as "LDAM-DRW + CMO", without the parts that `hidden_keys` determine."""
    recipe = group.metadata.recipe
    settings = {key: None if key in hidden_keys else get_setting(group, key) for key in METHOD_NAME_KEYS}
    method, loss, reweight, augmentation, tune, correction = settings.values()
    base_names = [
        SECOND_STAGE_NAMES.get(tune or ""),
        "LIFT" if "model.adapter_width" in recipe and not group.source else None,
        "MiSLAS stage 1" if group.metadata.experiment == "mislas_stage1" and "experiment" not in hidden_keys else None,
        OPTION_NAMES["method"].get(method or "", method) if method != "supervised" else None,
    ]
    base_name = next(filter(None, base_names), "")
    parts = [labels.get_label(name) for name in base_names[:-1] if name]
    parts += [labels.format_option("method", method)] if base_names[-1] else []
    if base_name in SECOND_STAGE_NAMES.values() and group.source:
        source_name = format_method_name(group.source, labels, select_inherited_keys(group, hidden_keys))
        if (base_name, source_name) != ("MiSLAS", labels.get_label("MiSLAS stage 1")):
            parts.insert(0, source_name)

    has_loss_name = loss and (not base_name or loss != IMPLIED_LOSSES.get(base_name, "ce"))
    parts += [labels.format_option("loss", loss)] if has_loss_name else []
    implied_reweight = "drw" if loss == "ride" else "none"
    if reweight == "none" != implied_reweight:
        parts[-1] += " without DRW"
    elif reweight not in (None, implied_reweight):
        reweight_name = labels.format_option("reweight", reweight)
        parts.append(f"{parts.pop()}-{reweight_name}" if has_loss_name else reweight_name)
    implied_augmentation = IMPLIED_AUGMENTATIONS.get(base_name, "none")
    if augmentation == "none" != implied_augmentation:
        parts[-1] += f" without {labels.format_option('augmentation', implied_augmentation)}"
    elif augmentation not in (None, implied_augmentation):
        parts.append(labels.format_option("augmentation", augmentation))
    if "optimizer.sam_radius" in recipe and "optimizer.sam_radius" not in hidden_keys:
        parts.append(labels.get_label("SAM"))
    if correction not in (None, "none"):
        for name, _, tau in (item.partition("-") for item in str(correction).split("+")):
            parts.append(labels.get_label(CORRECTION_NAMES.get(name, name)) + ("" if tau == "auto" else f" (τ={tau})"))
    return " + ".join(parts) or "Baseline"


def format_dataset_name(group: RunGroup, labels: Labels) -> str:
    """Return a title such as "CIFAR-100-LT, step imbalance, factor 100"."""
    recipe = group.metadata.recipe
    title = labels.format_option("dataset", recipe["dataset"])
    if factor := recipe.get("dataset.imbalance_factor"):
        profile = recipe.get("dataset.imbalance_profile")
        title += f", {profile} imbalance, factor {factor}" if profile else f", imbalance factor {factor}"
    if "dataset.split_seed" in group.metadata.departures:
        title += f", split seed {recipe['dataset.split_seed']}"
    return title
