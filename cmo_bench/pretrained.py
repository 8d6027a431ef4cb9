"""Metadata of pretrained weights: architecture, preprocessing and digest. Cached, so that reading it needs no torch."""

import contextlib
import hashlib
import importlib.metadata
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cmo_bench.errors import UserError, format_error_summary
from cmo_bench.storage import get_cache_directory, write_file

WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
REPOSITORY_PREFIXES = ("hf-hub:", "local-dir:")
REPOSITORY_FILES = ("model.safetensors", "pytorch_model.bin")
PREPROCESSING_KEYS = ("input_size", "crop_pct", "interpolation", "mean", "std")


class WeightsUnavailableError(UserError):
    """The weights are not on this machine and cannot be downloaded."""


def is_weights_reference(text: str) -> bool:
    """Whether `text` is a weights file, `hf-hub:REPO` or `local-dir:DIR`, as opposed to a registered name."""
    return text.startswith(REPOSITORY_PREFIXES) or text.lower().endswith(WEIGHTS_SUFFIXES)


def make_reference_absolute(reference: str) -> str:
    if reference.startswith("hf-hub:"):
        return reference
    prefix = "local-dir:" if reference.startswith("local-dir:") else ""
    return prefix + str(Path(reference.removeprefix(prefix)).expanduser().absolute())


def get_pinned_version(architecture: str) -> str:
    """Return the version that torchvision 0.26 calls DEFAULT."""
    return "IMAGENET1K_V1" if architecture in ("resnet18", "resnet34", "resnext101_64x4d") else "IMAGENET1K_V2"


def get_registered_preprocessing(name: str) -> dict[str, Any] | None:
    """Return the preprocessing in timm's `pretrained_cfg` for `name`, or None if timm has no such model."""
    name = name.removeprefix("timm/")

    def query_timm() -> dict[str, Any] | None:
        import timm

        if name not in timm.list_models() + timm.list_pretrained():
            return None
        config = timm.get_pretrained_cfg(name)
        return {key: getattr(config, key) for key in PREPROCESSING_KEYS} if config else {}

    return _get_cached_value(["timm", importlib.metadata.version("timm"), name], query_timm)


def compute_weights_digest(reference: str) -> str:
    path = find_weights_file(reference)
    file_stat = path.stat()

    def hash_file() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    return _get_cached_value([str(path), file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns], hash_file)


def find_weights_file(reference: str) -> Path:
    """Return the local file for `reference`, downloaded if it is on the model hub."""
    if reference.startswith("hf-hub:"):
        return _download_file(reference, *REPOSITORY_FILES)
    path = Path(reference.removeprefix("local-dir:"))
    if reference.startswith("local-dir:"):
        files = [file for file in sorted(path.glob("*")) if file.suffix in WEIGHTS_SUFFIXES]
        if len(files) > 1 and not any(file.name in REPOSITORY_FILES for file in files):
            raise UserError(f"{path} holds {len(files)} weights files. Choose one, as in model.name={files[0]}.")
        path = next((file for file in files if file.name in REPOSITORY_FILES), next(iter(files), path))
    if not path.is_file():
        raise WeightsUnavailableError(f"There is no weights file at {path}. Check model.name and model.weights.")
    return path


def read_architecture(reference: str) -> dict[str, Any]:
    """Return the model settings of the network of `reference`, from timm's config.json or the file's stem."""
    if reference.startswith("hf-hub:"):
        path = _download_file(reference, "config.json")
    else:
        weights_file = find_weights_file(reference)
        path = weights_file.with_name("config.json")
        # A config.json beside a file with a model's name may describe another file in that directory.
        if weights_file.name not in REPOSITORY_FILES and get_registered_preprocessing(weights_file.stem) is not None:
            return {"name": weights_file.stem}
    try:
        content = json.loads(path.read_bytes())
        preprocessing = content.get("pretrained_cfg", content)
        return {
            "name": content["architecture"],
            "model_args": content.get("model_args") or None,
            "pretrained_cfg": {key: preprocessing[key] for key in PREPROCESSING_KEYS if preprocessing.get(key)},
        }
    except (OSError, ValueError, KeyError, AttributeError):
        raise UserError(
            f"Cannot tell the architecture of {reference}: it has no config.json in timm's format.\n"
            f"Name it, as in model.name=resnet50 model.weights={reference}"
        ) from None


def _download_file(reference: str, *file_names: str) -> Path:
    """Return the first of `file_names` that the hub repository, or its local cache, holds."""
    from huggingface_hub import hf_hub_download

    repository, _, revision = reference.removeprefix("hf-hub:").partition("@")
    errors = []
    for file_name in file_names:
        try:
            return Path(hf_hub_download(repository, file_name, revision=revision or None))
        except Exception as error:  # the hub's client has many exception types
            errors.append(format_error_summary(error))
    raise WeightsUnavailableError(
        f"Cannot download {file_names[0]} of {reference}: {errors[0]}\n"
        "Check the name and the network, or use model.name=local-dir:DIR."
    )


def _get_cached_value(key: list[Any], compute: Callable[[], Any]) -> Any:
    path = get_cache_directory() / "pretrained" / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    text = json.dumps(compute())
    with contextlib.suppress(UserError):  # a read-only cache only costs time
        write_file(path, text)
    return json.loads(text)
