"""Build the built-in transforms from a config."""

from cmo_bench.config.schema import Config
from cmo_bench.transforms.base import TransformName
from cmo_bench.transforms.files import FileTransform
from cmo_bench.transforms.in_memory import (
    AutoAugmentTransform,
    BasicTransform,
    MoCoV2Transform,
    SimCLRTransform,
    StrongTransform,
)

IN_MEMORY_TRANSFORMS: dict[TransformName, type[BasicTransform]] = {
    "basic": BasicTransform,
    "strong": StrongTransform,
    "autoaugment": AutoAugmentTransform,
    "blur": MoCoV2Transform,
    "simclr": SimCLRTransform,
    "mocov2": MoCoV2Transform,
}


def build_in_memory_transform(config: Config, name: TransformName) -> BasicTransform:
    settings = config.transform
    return IN_MEMORY_TRANSFORMS[name](pad=settings.pad or 0, flip=settings.flip, rotation=settings.rotation or 0)


def build_file_transform(config: Config, name: TransformName = "basic") -> FileTransform:
    transform = config.transform
    return FileTransform(
        size=transform.size,
        resize_mode=transform.resize_mode or "crop",
        # In-memory images are evaluated uncropped, so the same holds for a file passed to their model.
        crop_fraction=transform.crop_fraction
        or (1 if transform.min_crop_area is None else FileTransform.crop_fraction),
        interpolation=transform.interpolation or "bilinear",
        max_value="auto" if transform.min_crop_area is None else transform.max_value,
        apply_exif_and_alpha=config.dataset.kind not in ("imagenetlt", "inat2018", "placeslt"),
        policy=name,
        min_crop_area=transform.min_crop_area or 0,
        flip=transform.flip,
        jitter=transform.jitter or 0,
        mean=transform.mean,
    )
