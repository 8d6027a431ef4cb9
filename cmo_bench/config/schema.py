"""The typed config. Defaults are in configs/; None marks a setting that the selected option does not have."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from cmo_bench.errors import UserError
from cmo_bench.schedule import Schedule
from cmo_bench.validation import (
    BelowOne,
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveInt,
    RangeConstraint,
    Seed,
    check_device_name,
    validate_arguments,
    validate_value,
)

ImageSize = Annotated[int, RangeConstraint("from 8 to 1024 pixels", lambda value: 8 <= value <= 1024)]
Padding = Annotated[int, RangeConstraint("from 0 to 16", lambda value: 0 <= value <= 16)]
PatchCount = Annotated[int, RangeConstraint("from 1 to 16", lambda value: 1 <= value <= 16)]
EpochCount = Annotated[NonNegativeInt, RangeConstraint("at most 100,000", lambda value: value <= 100_000)]
BatchSize = Annotated[PositiveInt, RangeConstraint("at most 65,536", lambda value: value <= 65_536)]
ExpertCount = Annotated[PositiveInt, RangeConstraint("at most 32", lambda value: value <= 32)]
WorkerCount = Annotated[NonNegativeInt, RangeConstraint("at most 256", lambda value: value <= 256)]


BENCHMARK_DATASETS = ("cifar100lt", "cifar10lt", "digitslt", "imagenetlt", "inat2018", "placeslt")
UNTYPED_SECTIONS = ("method", "loss", "model")
# For a custom optimizer, these are ordinary constructor arguments, which the recipe does not set.
BUILTIN_OPTIMIZER_KEYS = ("momentum", "nesterov", "muon_lr", "betas")
PROBE_TARGET = "cmo_bench.methods.Probe"
RESNET32_TARGET = "cmo_bench.models.resnet32.ResNet32"
SUPERVISED_TARGET = "cmo_bench.methods.Supervised"
FINE_TUNING_KEYS = ("method.head_init", "method.freeze_batch_norm")
STEPWISE_GROUPS = ("loss", "reweight", "sampler", "augmentation", "optimizer", "schedule")
STEPWISE_KEYS = (
    "transform",
    *(f"transform.{name}" for name in ("flip", "pad", "rotation", "min_crop_area", "jitter")),
    *(f"trainer.{name}" for name in ("epochs", "batch_size", "drop_last", "tune", "eval_every")),
    *(f"trainer.{name}" for name in ("precision", "compile", "kernels")),
)


def is_stepwise_key(key: str) -> bool:
    """Whether only step-wise training uses the dotted `key`, so that method=probe does not."""
    return key in STEPWISE_KEYS or key.partition(".")[0] in STEPWISE_GROUPS


@dataclass(frozen=True, kw_only=True)
class TypedSection:
    """A section with fixed settings, to which a custom component adds `_target_` and its constructor's arguments."""

    kind: str
    _target_: str | None = None
    _arguments_: dict[str, Any] = field(default_factory=dict, hash=False)  # serialized beside the fixed settings

    @property
    def is_custom(self) -> bool:
        return bool(self._target_)

    @classmethod
    def list_custom_setting_names(cls) -> list[str]:
        """Return the fixed settings that the section keeps when it has a custom component."""
        return list_setting_names(cls)

    def get_constructor_settings(self) -> dict[str, Any]:
        """Return the fixed settings that a custom component receives if its constructor declares them."""
        return {name: value for name in self.list_custom_setting_names() if (value := getattr(self, name)) is not None}

    def _validate_kind(self, group: str, builtin_kinds: tuple[str, ...]) -> None:
        if not self.is_custom and self.kind not in builtin_kinds:
            raise UserError(f"{group}={self.kind} is not built in, so its YAML needs a _target_ that names its class.")


@dataclass(frozen=True, kw_only=True)
class DatasetConfig(TypedSection):
    root: str | None
    imbalance_factor: Positive | None
    imbalance_profile: Literal["exponential", "step"] | None = None  # None is exponential
    split_seed: Seed | None
    holdout: BelowOne | None
    many_above: NonNegativeInt
    few_below: NonNegativeInt
    # 1 is the holdout of runs stored by release 0.3.0 or earlier, which their second stages inherit.
    holdout_version: Literal[1, 2] = 1
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    image_directory: str | None = None
    _trust_error_: str | None = None  # why the custom reader of a loaded run must not be imported
    # Images that must be in the training split: those in this run's trained_on.txt, and others by digest.
    _trained_run_: str | None = None
    _related_digests_: frozenset[str] = frozenset()

    @property
    def is_benchmark(self) -> bool:
        return self.kind in BENCHMARK_DATASETS and not self.is_custom

    def keep_training_images(self, run_path: str | Path) -> "DatasetConfig":
        """Return a config whose training split has every image of the data that the run was trained on.

        Benchmarks and the splits of release 0.3.0 never move images, so their config is unchanged.
        """
        can_move_images = self.is_custom or self.holdout_version > 1
        return dataclasses.replace(self, _trained_run_=str(Path(run_path).absolute())) if can_move_images else self

    def check_trust(self) -> None:
        if self._trust_error_:
            raise UserError(self._trust_error_)

    def get_constructor_settings(self) -> dict[str, Any]:
        return super().get_constructor_settings() | ({"root": Path(self.root)} if self.root else {})

    def __post_init__(self) -> None:
        self._validate_kind("dataset", (*BENCHMARK_DATASETS, "folder", "csv"))
        if self.imbalance_factor is not None and self.imbalance_factor < 1:
            raise UserError(
                "dataset.imbalance_factor (largest class count / smallest) must be at least 1, "
                f"got {self.imbalance_factor:g}. Did you mean {1 / self.imbalance_factor:.4g}?"
            )
        if self.few_below > self.many_above + 1:
            raise UserError(
                f"dataset.few_below ({self.few_below}) must be at most dataset.many_above + 1 ({self.many_above + 1})."
            )


@dataclass(frozen=True, kw_only=True)
class ReweightConfig:
    kind: str
    start: Fraction | None
    beta: BelowOne | None


@dataclass(frozen=True, kw_only=True)
class SamplerConfig(TypedSection):
    r: NonNegative | None = None  # None weights by the effective number of samples
    level: Literal["image", "class"] = "image"
    images_per_visit: PositiveInt | None = None  # if set, the classes are visited in cycles, and not by weight

    @classmethod
    def list_custom_setting_names(cls) -> list[str]:
        return ["r", "level"]


@dataclass(frozen=True, kw_only=True)
class AugmentationConfig(TypedSection):
    background: Literal["shuffle", "weighted"]
    foreground: Literal["none", "shuffle", "weighted", "permuted"]
    operation: Literal["none", "paste", "paste_per_image", "blend", "remix", "cutout", "blur", "jitter"]
    prob: Fraction | None = None
    alpha: Positive | None = None
    start: Fraction | None = None
    stop: Fraction | None = None
    patches: PatchCount | None = None

    @property
    def uses_sampler(self) -> bool:
        return self.background == "weighted" or (self.foreground == "weighted" and self.prob != 0)

    def __post_init__(self) -> None:
        if self.start is not None and self.stop is not None and self.start >= self.stop:
            raise UserError(f"augmentation.start ({self.start:g}) must be below augmentation.stop ({self.stop:g}).")
        if not self.is_custom and (self.foreground == "none") != (self.operation in ("none", "cutout")):
            raise UserError(
                f"augmentation.operation={self.operation} conflicts with augmentation.foreground={self.foreground}."
            )
        if self.operation != "none" and None in (self.prob, self.start, self.stop):
            raise UserError(f"augmentation={self.kind} never mixes. Start from one that does, such as cmo.")


@dataclass(frozen=True, kw_only=True)
class TransformConfig(TypedSection):
    size: ImageSize
    mean: list[Fraction]
    std: list[Positive]
    flip: bool
    pad: Padding | None  # these two for in-memory images
    rotation: NonNegative | None
    min_crop_area: Fraction | None  # these two for image files
    jitter: Fraction | None
    # None gives the benchmarks' preprocessing: a bilinear resize to 256/224 of `size` and a center crop.
    resize_mode: Literal["crop", "squash", "pad"] | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None
    crop_fraction: Annotated[float, RangeConstraint("from 0.5 to 1", lambda value: 0.5 <= value <= 1)] | None = None
    max_value: Positive | Literal["auto"] | None = None

    def __post_init__(self) -> None:
        self._validate_kind("transform", ("basic", "strong", "autoaugment", "blur"))
        if len(self.mean) != 3 or len(self.std) != 3:
            raise UserError(f"transform.mean and transform.std need three values each, got {self.mean} and {self.std}.")


@dataclass(frozen=True, kw_only=True)
class ParameterGroupConfig:
    pattern: str  # an fnmatch pattern for parameter names, such as model.backbone.*
    lr_scale: NonNegative = 1.0
    weight_decay: NonNegative | None = None  # None keeps optimizer.weight_decay


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(TypedSection):
    kind: str = "sgd"
    lr: Positive
    momentum: BelowOne = 0.0
    weight_decay: NonNegative
    nesterov: bool = False
    muon_lr: BelowOne = 0.0
    betas: list[BelowOne] = field(default_factory=lambda: [0.9, 0.999])
    parameter_groups: list[ParameterGroupConfig] = field(default_factory=list)
    sam_radius: NonNegative = 0.0
    sam_later_radii: list[list[NonNegative]] = field(default_factory=list)  # pairs of progress and radius

    @classmethod
    def list_custom_setting_names(cls) -> list[str]:
        return [name for name in list_setting_names(cls) if name not in BUILTIN_OPTIMIZER_KEYS]

    def __post_init__(self) -> None:
        self._validate_kind("optimizer", ("sgd", "adamw"))
        if self.kind == "sgd" and (self.nesterov or self.muon_lr) and not self.momentum:
            raise UserError("optimizer.nesterov and optimizer.muon_lr need an optimizer.momentum above 0, got 0.")
        if self.kind == "adamw" and len(self.betas) != 2:
            raise UserError(f"optimizer.betas needs two values, such as [0.9,0.999], got {self.betas}.")
        starts = [pair[0] for pair in self.sam_later_radii if len(pair) == 2 and pair[0] <= 1]
        if len(starts) != len(self.sam_later_radii) or starts != sorted(starts):
            raise UserError(
                "optimizer.sam_later_radii needs [progress,radius] pairs, with progress ascending from 0 to 1, "
                f"such as [[0.8,0.5]], got {self.sam_later_radii}."
            )


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    epochs: EpochCount
    batch_size: BatchSize
    tune: Literal["all", "head", "scales", "head_and_scales"]
    eval_every: PositiveInt
    device: str
    precision: Literal["auto", "float32", "bfloat16", "float16"]
    compile: bool | Literal["auto"]
    workers: WorkerCount | Literal["auto"]
    kernels: Literal["auto", "triton", "torch"] = "auto"
    drop_last: bool = False

    def __post_init__(self) -> None:
        check_device_name(self.device)
        if self.device == "mps" and self.compile is True:
            raise UserError("trainer.device=mps supports only eager execution. Remove trainer.compile=true.")


@dataclass(frozen=True, kw_only=True)
class Config:
    dataset: DatasetConfig
    # These three hold `kind`, `_target_` and the class's arguments, which are validated when it is constructed.
    method: dict[str, Any] = field(default_factory=lambda: {"kind": "supervised", "_target_": SUPERVISED_TARGET})
    loss: dict[str, Any]
    model: dict[str, Any]
    reweight: ReweightConfig
    sampler: SamplerConfig
    augmentation: AugmentationConfig
    transform: TransformConfig
    schedule: Schedule
    optimizer: OptimizerConfig
    trainer: TrainerConfig
    experiment: str | None
    seed: Seed
    source: str | None
    out: str

    @property
    def is_probe(self) -> bool:
        return self.method["_target_"] == PROBE_TARGET

    def __post_init__(self) -> None:
        for group in UNTYPED_SECTIONS:
            if not isinstance(getattr(self, group).get("_target_"), str):
                raise UserError(f"The YAML of this {group} needs a _target_ that names its class.")
        if self.trainer.epochs == 0 and not self.is_probe:
            raise UserError("trainer.epochs must be at least 1, not 0. To fit only a head, use method=probe.")
        validate_value(self.model.get("head"), Literal["linear", "cosine", "normalized"], "model.head")
        validate_value(self.model.get("adapter_width", 0), NonNegativeInt | Literal["auto"], "model.adapter_width")
        validate_value(self.model.get("experts"), ExpertCount, "model.experts")
        if self.loss.get("kind") in ("ldam", "ride"):
            validate_value(self.loss.get("scale"), Positive, "loss.scale")
            if (self.model["head"], self.model.get("scale")) != ("cosine", self.loss["scale"]):
                raise UserError(
                    f"loss={self.loss['kind']} needs model.head=cosine, and model.scale equal to loss.scale."
                )
        validate_value(self.model.get("scale"), Positive, "model.scale")
        if (self.experiment, self.trainer.tune, self.source) == ("mislas", "head_and_scales", None):
            raise UserError(
                "experiment=mislas is the second stage, and needs source=RUN. "
                "Train that run first, with experiment=mislas_stage1."
            )
        if self.trainer.tune != "all" and self.source is None:
            raise UserError(f"trainer.tune={self.trainer.tune} starts from a finished run. Add source=RUN.")

    @classmethod
    def from_dict(cls, values: Any) -> "Config":
        if isinstance(values, Mapping):
            values = {group: _nest_arguments(group, section) for group, section in values.items()}
        return cls(**validate_arguments(cls, values, ""))

    def to_dict(self) -> dict[str, Any]:
        """Return the content of config.yaml, the inverse of `from_dict`."""
        values = dataclasses.asdict(self)
        for group, section_class in TYPED_SECTIONS.items():
            section = values[group]
            if section["_target_"]:
                names = ("kind", "_target_", *section_class.list_custom_setting_names())
                values[group] = {name: section[name] for name in names} | section["_arguments_"]
            else:
                values[group] = {name: section[name] for name in ("kind", *list_setting_names(section_class))}
        return values


TYPED_SECTIONS: dict[str, type[TypedSection]] = {
    group: annotation
    for group, annotation in typing.get_type_hints(Config).items()
    if TypedSection in getattr(annotation, "__mro__", ())
}


def list_setting_names(section_class: type) -> list[str]:
    """Return the fixed settings of a section's dataclass, without `kind`."""
    return [item.name for item in dataclasses.fields(section_class) if item.name != "kind" and item.name[0] != "_"]


def _nest_arguments(group: str, section: Any) -> Any:
    """Move the keys of a custom component that are not fixed settings of its section into `_arguments_`."""
    if group not in TYPED_SECTIONS or not isinstance(section, Mapping) or not section.get("_target_"):
        return section
    fixed_keys = ("kind", "_target_", *TYPED_SECTIONS[group].list_custom_setting_names())
    arguments = {key: value for key, value in section.items() if key not in fixed_keys}
    return {key: section[key] for key in fixed_keys if key in section} | {"_arguments_": arguments}
