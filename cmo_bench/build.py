"""From a validated config to the objects that train it."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from cmo_bench.config.components import (
    Component,
    build_component,
    get_component,
    get_custom_components,
    import_component_class,
)
from cmo_bench.config.model_weights import get_model_library
from cmo_bench.config.schema import SUPERVISED_TARGET, Config
from cmo_bench.config.source_code import PACKAGE_DIGEST, compute_digest, read_custom_modules
from cmo_bench.datasets.dataset import Dataset, FileSplit, InMemorySplit
from cmo_bench.engine.checkpoints import load_checkpoint
from cmo_bench.engine.epoch_plan import EpochPlanner
from cmo_bench.engine.features import FeatureExtractor
from cmo_bench.engine.preview import MixedSample, iter_mixed_samples
from cmo_bench.engine.runtime import Runtime, can_run_triton, get_default_worker_count, resolve_runtime
from cmo_bench.engine.trainer import Trainer
from cmo_bench.errors import UserError
from cmo_bench.kernels.fused_resnet32 import supports_fused_kernels
from cmo_bench.losses import Loss, build_target, class_balanced_weights
from cmo_bench.methods import Method, MethodContext, ViewSpec
from cmo_bench.methods.base import HeadInit
from cmo_bench.methods.fine_tuning import FineTuningMethod
from cmo_bench.mixing.base import IdentityMixer, Mixer
from cmo_bench.mixing.blend import Blend, Remix
from cmo_bench.mixing.distort import Blur, Jitter
from cmo_bench.mixing.paste import Cutout, Paste
from cmo_bench.models.classifier import Classifier, move_to_device
from cmo_bench.models.heads import LinearHead
from cmo_bench.models.resnet32 import STANDARD_WIDTH, ResNet32
from cmo_bench.optim.muon import Muon, validate_kernels
from cmo_bench.optim.parameter_groups import build_parameter_groups
from cmo_bench.optim.sam import SharpnessPerturbation
from cmo_bench.preprocessing import build_file_transform, build_in_memory_transform
from cmo_bench.pretrained import compute_weights_digest, find_weights_file
from cmo_bench.runs import RunDirectory
from cmo_bench.sampling import ClassCycleSampler, ClassWeightedSampler, Sampler
from cmo_bench.sources.base import ImageSource
from cmo_bench.sources.files import FileImageSource
from cmo_bench.sources.in_memory import CHUNK_SIZE, CROP_CHUNK_BYTES, InMemoryImageSource
from cmo_bench.transforms.base import Transform, TransformName
from cmo_bench.validation import validate_value

log = logging.getLogger(__name__)

# A run that sees fewer images is over before compiling would pay off.
MIN_IMAGES_FOR_COMPILE = 1_000_000
STEP_COMPONENT_BASES = {"method": Method, "loss": Loss, "model": nn.Module, "augmentation": Mixer}


def build_runtime(config: Config, dataset: Dataset) -> Runtime:
    """Decide how a step is executed. `engine.executors` carries that out."""
    settings = config.trainer
    runtime = resolve_runtime(settings.device, settings.precision)
    use_cuda_graph = settings.compile is not False and _supports_cuda_graph(config, runtime)
    if settings.kernels == "triton":
        if _supports_fused_kernels(config, runtime):
            return dataclasses.replace(runtime, kernels="triton", use_cuda_graph=use_cuda_graph)
        log.info(
            "Using torch: trainer.kernels=triton needs an unfrozen ResNet-32 with model.width=16 in 16-bit precision, "
            "on one NVIDIA GPU from Ampere on, with Triton and a C compiler."
        )
    is_long = settings.epochs * len(dataset.train.labels) >= MIN_IMAGES_FOR_COMPILE
    is_compiled = is_long and can_run_triton(runtime.device) if settings.compile == "auto" else settings.compile
    return dataclasses.replace(runtime, compile=is_compiled, use_cuda_graph=use_cuda_graph)


def _supports_fused_kernels(config: Config, runtime: Runtime) -> bool:
    if runtime.device.type != "cuda" or runtime.world_size > 1 or config.trainer.tune != "all":
        return False
    if config.method.get("freeze_batch_norm"):  # the kernels use batch statistics
        return False
    if any(group.lr_scale == 0 for group in config.optimizer.parameter_groups):  # they compute every gradient
        return False
    if import_component_class(_require_component(config, "model"), nn.Module) is not ResNet32:
        return False
    with torch.device("meta"):
        backbone = ResNet32(experts=config.model["experts"], width=config.model.get("width", STANDARD_WIDTH))
    image_size, device = config.transform.size, runtime.device
    return can_run_triton(device) and supports_fused_kernels(backbone, image_size, device, runtime.dtype)


def _supports_cuda_graph(config: Config, runtime: Runtime) -> bool:
    """A CUDA graph runs no Python, so custom code must opt in: a counter in it would silently stop."""
    if runtime.device.type != "cuda" or runtime.world_size > 1 or get_component(config, "optimizer"):
        return False
    if runtime.dtype == torch.float16 and config.optimizer.muon_lr:  # skipping an overflowed step reads a flag back
        return False
    custom_components = get_custom_components(config)
    for group, base in STEP_COMPONENT_BASES.items():
        if component := get_component(config, group):
            declared_attributes = vars(import_component_class(component, base))  # not inherited ones
            if not declared_attributes.get("supports_cuda_graph", component not in custom_components):
                return False
    return True


def _require_component(config: Config, group: str) -> Component:
    component = get_component(config, group)
    assert component
    return component


def build_model(config: Config, class_count: int, *, download: bool = True, **options: bool) -> Classifier:
    """Build a new model, with `options` for `Classifier`.

    Without `download`, pretrained weights are skipped, since saved ones will replace them.
    """
    component = _require_component(config, "model")
    arguments = dict(component.arguments)
    head, scale, experts = (arguments.pop(key) for key in ("head", "scale", "experts"))
    if experts > 1 and "experts" not in inspect.signature(import_component_class(component, nn.Module)).parameters:
        kind = config.model["kind"]
        raise UserError(f"model={kind} has no expert form, which RIDE needs. Use one such as model=resnet50.")
    digest = arguments.pop("weights_digest", None) if get_model_library(config.model) else None
    if not download and "pretrained" in arguments:
        arguments["pretrained"] = False
    elif digest and arguments.get("pretrained"):
        if compute_weights_digest(arguments["weights"]) != digest:
            raise UserError(f"{arguments['weights']} changed after this run was planned. Repeat the command.")
        arguments["weights"] = str(find_weights_file(arguments["weights"]))
    image_size = config.transform.size
    context = {"image_size": image_size, "experts": experts, "class_count": class_count}
    return Classifier(
        build_component(component._replace(arguments=arguments), nn.Module, **context),
        class_count=class_count,
        image_size=image_size,
        normalization=(config.transform.mean, config.transform.std),
        head=head,
        scale=scale,
        experts=experts,
        **options,
    )


def restore_model(config: Config, class_count: int, run: RunDirectory) -> Classifier:
    """Load the model of a finished run."""
    state = load_checkpoint(run.checkpoint_file)
    weights = state.get("model") if isinstance(state, dict) else None
    if not isinstance(weights, dict):
        raise UserError(f"{run.checkpoint_file} is not a checkpoint of cmo_bench.")
    if adapter_key := next((key for key in weights if key.endswith(".adapter.down.bias")), None):
        # With `auto`, the width follows the class count of the first run in a chain of sources.
        config = dataclasses.replace(config, model=config.model | {"adapter_width": len(weights[adapter_key])})
    model = build_model(config, class_count, download=False, class_scales="class_scales" in weights)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        reason = str(error).splitlines()[-1].strip()[:200]
        raise UserError(f"{run.checkpoint_file} does not fit the model's settings: {reason}") from None
    return model


@torch.no_grad()
def _restore_source_model(config: Config, class_names: Sequence[str], source: RunDirectory) -> Classifier:
    """Load the source run's model. With other classes, a new head copies the rows of those with the same name."""
    source_names = source.read_result()["class_names"]
    model = restore_model(config, len(source_names), source)
    if source_names != list(class_names) and not config.dataset.is_benchmark:
        source_labels = {name: label for label, name in enumerate(source_names)}
        labels = [label for label, name in enumerate(class_names) if name in source_labels]
        source_rows = [source_labels[class_names[label]] for label in labels]
        head = build_model(config, len(class_names), download=False).head
        head.weight[:, labels] = model.head.weight[:, source_rows]
        if isinstance(head, LinearHead) and isinstance(model.head, LinearHead):
            head.bias[..., labels] = model.head.bias[..., source_rows]
        model.head, model.class_scales = head, None
    return model


def build_initial_model(config: Config, class_names: Sequence[str], *, is_resuming: bool = False) -> Classifier:
    """Build the model of epoch 0, with only the parts that `trainer.tune` names left trainable.

    With `is_resuming`, pretrained weights are not loaded, since the checkpoint replaces them.
    """
    torch.default_generator.manual_seed(config.seed)
    class_count = len(class_names)
    if config.source is None:
        allow_kaiming = import_component_class(_require_component(config, "method"), Method).allow_kaiming_head_init
        model = build_model(config, class_count, download=not is_resuming, allow_kaiming_head_init=allow_kaiming)
    else:
        model = _restore_source_model(config, class_names, RunDirectory.open_finished(config.source))
    if config.trainer.tune == "head":
        model.head, model.class_scales = build_model(config, class_count, download=False).head, None
        model.freeze_all_except(model.head)
    elif config.trainer.tune != "all":
        if model.class_scales is None:
            model.class_scales = nn.Parameter(torch.ones(class_count))
        if config.trainer.tune == "scales":
            model.freeze_all_except(model.class_scales)
        else:  # the backbone stays in training mode, so its BatchNorm statistics adapt to the sampler
            model.backbone.requires_grad_(False)
    if config.optimizer.muon_lr and not is_resuming:
        validate_kernels(model)
    return model


def build_loss(config: Config, class_counts: NDArray[np.int64], model: Classifier) -> Loss:
    component = _require_component(config, "loss")
    loss_class = import_component_class(component, Loss)
    if "class_counts" not in inspect.signature(loss_class).parameters or loss_class.forward is not Loss.forward:
        raise UserError(f"{component.target} must take class_counts, and define per_image and not forward.")
    return build_component(component, Loss, class_counts=class_counts, feature_count=model.feature_count, model=model)


def build_mixer(config: Config) -> Mixer:
    augmentation = config.augmentation
    if component := get_component(config, "augmentation"):
        return build_component(component, Mixer, image_size=config.transform.size)
    alpha, patches = augmentation.alpha or 1.0, augmentation.patches or 1
    factories: dict[str, Callable[[], Mixer]] = {
        "none": IdentityMixer,
        "paste": functools.partial(Paste, alpha=alpha, patches=patches),
        "paste_per_image": functools.partial(Paste, alpha=alpha, patches=patches, per_image=True),
        "blend": functools.partial(Blend, alpha=alpha),
        "remix": functools.partial(Remix, alpha=alpha),
        "cutout": functools.partial(Cutout, fill=config.transform.mean),
        "blur": Blur,
        "jitter": Jitter,
    }
    return factories[augmentation.operation]()


def build_sampler(config: Config, labels: NDArray[np.int64]) -> Sampler:
    arguments: dict[str, Any] = {"labels": labels, "r": config.sampler.r, "level": config.sampler.level}
    if component := get_component(config, "sampler"):
        return build_component(component, Sampler, **arguments)
    if config.sampler.images_per_visit:
        return ClassCycleSampler(labels, images_per_visit=config.sampler.images_per_visit)
    return ClassWeightedSampler(**arguments)


def build_method(config: Config, class_counts: NDArray[np.int64], model: Classifier, dtype: torch.dtype) -> Method:
    component, reweight = _require_component(config, "method"), config.reweight
    method_class = import_component_class(component, Method)
    if "context" not in inspect.signature(method_class).parameters:
        raise UserError(f"{component.target} must take context, and pass it to Method.__init__.")
    arguments = dict(component.arguments)
    options = {
        name: validate_value(arguments.pop(name), annotation, f"method.{name}")
        for name, annotation in (("head_init", HeadInit), ("freeze_batch_norm", bool))
        if name in arguments and issubclass(method_class, FineTuningMethod)
    }
    context = MethodContext(
        model=model,
        mixer=build_mixer(config),
        loss=build_loss(config, class_counts, model),
        class_weights=None if reweight.beta is None else class_balanced_weights(class_counts, reweight.beta),
        reweight_start=reweight.start or 0,
        dtype=dtype,
        **options,
    )
    method = build_component(component._replace(arguments=arguments), Method, context=context)
    if method.foreground_spec and config.augmentation.kind != "none":
        raise UserError(
            f"method={config.method['kind']} samples and mixes its own images, so it cannot be combined with "
            f"augmentation={config.augmentation.kind}. Use augmentation=none."
        )
    # Registered, so that a view's own mixer moves to the device with the method.
    view_mixers = (spec.mixer for spec in method.view_specs if spec.mixer not in (None, method.mixer))
    method.view_mixers = nn.ModuleList(cast(Iterator[Mixer], view_mixers))
    return method


def build_optimizer(config: Config, method: Method) -> torch.optim.Optimizer:
    settings = config.optimizer
    groups = build_parameter_groups(method, settings.parameter_groups, settings.lr)
    options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if component := get_component(config, "optimizer"):
        return build_component(component, torch.optim.Optimizer, params=groups, **options)
    if settings.kind == "adamw":
        beta1, beta2 = settings.betas
        is_cuda = method.model.mean.is_cuda
        return torch.optim.AdamW(groups, betas=(beta1, beta2), fused=True, capturable=is_cuda, **options)
    optimizer_class = functools.partial(Muon, muon_lr=settings.muon_lr) if settings.muon_lr else torch.optim.SGD
    optimizer = optimizer_class(groups, momentum=settings.momentum, nesterov=settings.nesterov, fused=True, **options)
    if settings.momentum:
        # Fused SGD leaves its buffers uninitialized if float16 overflows and the first step is skipped.
        for group in groups:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def build_planner(config: Config, labels: NDArray[np.int64], method: Method | None = None) -> EpochPlanner:
    """Without a `method`, the planner has a single view with the configured mixer."""
    augmentation = config.augmentation
    planner = EpochPlanner(
        labels=labels,
        sampler=build_sampler(config, labels),
        mixers=[spec.mixer or IdentityMixer() for spec in method.view_specs] if method else [build_mixer(config)],
        background=augmentation.background,
        foreground=augmentation.foreground,
        mix_probability=augmentation.prob or 0,
        mix_window=(augmentation.start or 0, augmentation.stop or 0),
        image_size=config.transform.size,
        batch_size=config.trainer.batch_size,
        drop_last=config.trainer.drop_last,
        epochs=config.trainer.epochs,
        seed=config.seed,
    )
    if method and method.foreground_spec:
        return dataclasses.replace(
            planner,
            sampler=ClassWeightedSampler(labels, r=method.foreground_spec.r),
            foreground="weighted",
            mix_probability=1,
            mix_window=(0, 1),
            shares_mixer_seed=True,
        )
    if planner.mix_probability and next(planner.iter_mixing_epochs(), None) is None:
        log.info("No step will be mixed. Raise trainer.epochs or augmentation.prob, or widen the mixing window.")
    return planner


def build_source(config: Config, dataset: Dataset, device: torch.device, view: ViewSpec | None = None) -> ImageSource:
    """Without a `view`, the source serves evaluation only, so a custom transform is not imported."""
    settings, transform = config.transform, view.transform if view else "basic"
    if transform is None:
        transform = _build_custom_transform(config) or cast(TransformName, settings.kind)
    custom_transform = transform if isinstance(transform, Transform) else None
    name: TransformName = "basic" if isinstance(transform, Transform) else transform
    if name not in (names := get_args(TransformName)):
        raise UserError(f"ViewSpec.transform must be None, a Transform or one of {names}, not {transform!r}.")
    if isinstance(dataset.train, InMemorySplit):
        augment = build_in_memory_transform(config, name)
        splits = cast(dict[str, InMemorySplit], dataset.splits)
        chunk_size = CHUNK_SIZE
        if name == "basic" and not (augment.rotation or custom_transform):  # others' draws depend on the chunk size
            chunk_size = max(CROP_CHUNK_BYTES // dataset.train.pixels[0].nbytes, CHUNK_SIZE)
        return InMemoryImageSource(splits, augment, custom_transform, settings.size, device, chunk_size)
    file_transform = build_file_transform(config, name)
    worker_count = resolve_worker_count(config.trainer.workers)
    file_splits = cast(dict[str, FileSplit], dataset.splits)
    return FileImageSource(file_splits, file_transform, custom_transform, worker_count, device)


def _build_custom_transform(config: Config) -> Transform | None:
    component, settings = get_component(config, "transform"), config.transform
    return component and build_component(component, Transform, size=settings.size, mean=settings.mean, std=settings.std)


def resolve_worker_count(setting: int | str) -> int:
    return setting if isinstance(setting, int) else get_default_worker_count()


def build_trainer(config: Config, dataset: Dataset, runtime: Runtime, *, is_resuming: bool = False) -> Trainer:
    model = build_initial_model(config, dataset.class_names, is_resuming=is_resuming)
    method = move_to_device(build_method(config, dataset.class_counts, model, runtime.dtype), runtime.device)
    sources = [build_source(config, dataset, runtime.device, spec) for spec in method.view_specs]
    radius, later_radii = config.optimizer.sam_radius, config.optimizer.sam_later_radii
    return Trainer(
        method=method,
        optimizer=build_optimizer(config, method),
        schedule=config.schedule,
        base_lr=config.optimizer.lr,
        planner=build_planner(config, dataset.train.labels, method),
        dataset=dataset,
        sources=sources,
        runtime=runtime,
        create_extractor=functools.partial(build_feature_extractor, config, dataset, runtime, source=sources[0]),
        perturbation=SharpnessPerturbation(method.parameters(), radius, later_radii) if radius else None,
    )


def build_feature_extractor(
    config: Config, dataset: Dataset, runtime: Runtime, model: Classifier, source: ImageSource
) -> FeatureExtractor:
    """`model` is in evaluation mode. Its weights are part of the cache key, so their origin and the head are not."""
    ignored_keys = ("head", "scale", "weights", "weights_digest", "pretrained")
    settings = {
        "model": {key: value for key, value in config.model.items() if key not in ignored_keys},
        "preprocessing": build_file_transform(config).describe_preprocessing(),
        "code": compute_digest({"cmo_bench": PACKAGE_DIGEST.encode(), **read_custom_modules(config)}),
    }
    return FeatureExtractor(model, source, dataset, runtime, config.transform.size, settings)


def iter_preview_samples(config: Config, dataset: Dataset, count: int) -> Iterator[MixedSample]:
    """Yield `count` images of the first view or, if the method defines its own mixing, of each view in turn."""
    method = None
    if config.method["_target_"] != SUPERVISED_TARGET:  # whose single view is known without building a model
        model = build_model(config, len(dataset.class_names), download=False)
        method = build_method(config, dataset.class_counts, model, torch.float32)
    planner = build_planner(config, dataset.train.labels, method)
    view_specs = method.view_specs[: None if method.foreground_spec else 1] if method else (ViewSpec(),)
    view_samples = []
    for view_index, spec in enumerate(view_specs):
        with contextlib.closing(build_source(config, dataset, torch.device("cpu"), spec)) as source:
            view_samples.append(list(iter_mixed_samples(planner, source, -(-count // len(view_specs)), view_index)))
    yield from itertools.islice(itertools.chain.from_iterable(zip(*view_samples, strict=True)), count)


def validate_components(
    config: Config, class_counts: NDArray[np.int64], *, load_weights: bool, model_cache: dict[str, Classifier]
) -> Method:
    """Build every component on the CPU, so that an invalid setting raises `UserError` before any job starts.

    `model_cache` shares models between the jobs of a sweep, since building one can take seconds.
    """
    class_count = len(class_counts)
    # Building the optimizer freezes the parameters that have lr_scale=0 in the cached model.
    groups = [(group.pattern, group.lr_scale == 0) for group in config.optimizer.parameter_groups]
    key = repr((config.model, config.transform.size, config.source, config.trainer.tune, class_count, groups))
    with torch.random.fork_rng(devices=[]):
        if key not in model_cache:
            model_cache[key] = build_initial_model(
                config, list(map(str, range(class_count))), is_resuming=not load_weights
            )
        model = model_cache[key]
        method = build_method(config, class_counts, model, torch.float32)
        target = build_target(torch.tensor([[0, 1]]), torch.ones(1, 2), torch.zeros(()))
        method.loss(
            torch.ones(model.experts, 2, class_count), target, torch.ones(model.experts, 2, model.feature_count)
        )
        build_optimizer(config, method)
        build_sampler(config, np.repeat(np.arange(class_count), class_counts))
        _build_custom_transform(config)
    return method
