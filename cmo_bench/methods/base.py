"""The base class of methods."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cmo_bench.losses import Loss, Target, build_target
from cmo_bench.methods.batch import Batch
from cmo_bench.mixing.base import Mixer
from cmo_bench.models.classifier import Classifier, to_channels_last
from cmo_bench.probing.cross_validation import LabeledFeatures
from cmo_bench.term_logging import TermLogger
from cmo_bench.transforms.base import Transform, TransformName

CLASSIFICATION_TERM = "classification_loss"

HeadInit = Literal["random", "probe"]
LoadFeatures = Callable[[str], LabeledFeatures | None]


class ViewSpec(NamedTuple):
    """How to produce one view. All views show the same images, with independent random augmentation.

    Attributes:
        transform: None for the run's `transform`, a built-in transform's name, or a `Transform` to run after `basic`.
        mixer: Mixes the view in the steps that `augmentation` selects, or in every step if the method has a
            `foreground_spec`. None leaves the view unmixed.
    """

    transform: TransformName | Transform | None = None
    mixer: Mixer | None = None


class ForegroundSpec(NamedTuple):
    """A method's request for its own foregrounds in every step, drawn with replacement, for shuffled backgrounds.

    It replaces `augmentation` and `sampler`, so any augmentation other than `none` is an error. All views get the same
    image pairs, and their mixers get identically seeded generators, so that they can share a mixing ratio.

    Attributes:
        r: An image of a class of n images has the weight n^−r.
    """

    r: float


@dataclass(frozen=True, kw_only=True)
class MethodContext:
    """The run's other components. A method passes it on to `Method.__init__`."""

    model: Classifier
    mixer: Mixer
    loss: Loss
    class_weights: Tensor | None = None  # [C], from `reweight`
    reweight_start: float = 0.0
    dtype: torch.dtype = torch.float32  # of the backbone
    # These two are the options of a `FineTuningMethod`.
    head_init: HeadInit = "random"  # a calibrated probe as the initial head protects a pretrained backbone
    freeze_batch_norm: bool = False  # keeps the model's running statistics, for which that probe was fitted


class Method(TermLogger):
    """The forward pass of a training step. A subclass implements `forward`, and may set `view_specs`.

    Its submodules and parameters are trained, and are saved with its persistent buffers for resuming. Only `model`
    is evaluated and exported.

    Attributes:
        model: The classifier.
        mixer: The mixer that `augmentation` selects.
        loss: The classification loss that `loss` selects.
        feature_count: D, the number of features of each expert.
        class_counts: [C], the number of training images of each class.
        view_specs: One entry for each of `Batch.views`. The default is a single view, mixed by `mixer`.
        foreground_spec: Set by a method that defines its own mixing. With None, `augmentation` defines it.
        allow_kaiming_head_init: A class attribute. With false, a new model's linear head starts as `nn.Linear` does,
            whatever the backbone.
    """

    allow_kaiming_head_init = True
    class_weights: Tensor | None

    def __init__(self, context: MethodContext) -> None:
        super().__init__()
        # The order of registration indexes the optimizer's state in stored checkpoints.
        self.model, self.mixer, self.loss = context.model, context.mixer, context.loss
        self.register_buffer("class_weights", context.class_weights, persistent=False)
        self.reweight_start, self.dtype = context.reweight_start, context.dtype
        self.feature_count = context.model.feature_count
        self.view_specs: tuple[ViewSpec, ...] = (ViewSpec(mixer=context.mixer),)
        self.foreground_spec: ForegroundSpec | None = None
        self._has_stateful_loss = type(context.loss).update_state is not Loss.update_state
        self._loss_inputs: tuple[Tensor, ...] = ()

    @property
    def class_counts(self) -> Tensor:
        return self.loss.class_counts

    def forward(self, batch: Batch) -> Tensor:
        """Return the scalar to minimize."""
        raise NotImplementedError

    def initialize_model(self, load_features: LoadFeatures, seed: int) -> float:
        """Called once before epoch 0, without gradients, and not when resuming. Returns the logits' temperature.

        `load_features` gives the initial backbone's cached features for "train" or "validation".
        """
        return 1.0

    def start_epoch(self, epoch: int) -> None:
        """Called before each epoch's first step, without gradients. Update buffers in place."""

    def finish_step(self, batch: Batch) -> None:
        """Called once after each optimizer step, without gradients. Update buffers in place."""

    def update_loss_state(self, batch: Batch) -> None:
        """Pass the step's logits, features and target to a stateful loss. The executor calls this."""
        if self._loss_inputs:
            # Every rank gets the global batch, so that all keep the same state.
            logits, features, labels, fractions = (
                batch.gather_rows(values.float().transpose(0, 1)).transpose(0, 1) for values in self._loss_inputs
            )
            self._loss_inputs = ()
            target = self.build_target(labels.round().long(), fractions, batch.progress)
            self.loss.finish_step(logits, target, features)

    def mix_view(self, batch: Batch, view_index: int = 0) -> tuple[Tensor, Target]:
        """Return this rank's float images [b, 3, H, W] in 0–1 for one view, and their target."""
        view, mixer = batch.views[view_index], self.view_specs[view_index].mixer
        images, fractions = view.images / 255, view.label_fractions
        if mixer is None:
            images = images[0]
        else:
            images, pixel_fractions = mixer.mix_images(images, view.mix_params[batch.shard_indices])
            if pixel_fractions is not None:
                fractions = fractions.index_copy(1, batch.shard_indices, pixel_fractions.to(fractions))
        target = self.build_target(view.labels, fractions, batch.progress)
        return images, target.select_shard(batch.shard_indices, batch.shard_weights)

    def build_target(self, labels: Tensor, label_fractions: Tensor, progress: Tensor) -> Target:
        """Apply `reweight` to the global batch's `labels` and `label_fractions`, both [K, B]."""
        return build_target(labels, label_fractions, progress, self.class_weights, self.reweight_start)

    def extract_features(self, images: Tensor) -> Tensor:
        """Run the backbone at `trainer.precision` on images [n, 3, H, W]. Returns float32 [experts, n, D]."""
        is_full_precision = self.dtype == torch.float32
        with contextlib.nullcontext() if is_full_precision else torch.autocast(images.device.type, self.dtype):
            return self.model.extract_features(to_channels_last(images))

    def compute_classification_loss(self, features: Tensor, target: Target, *, log: bool = True) -> Tensor:
        """Apply the model's head and the run's loss to `features` [experts, b, D].

        With `log`, the value is logged as `classification_loss`. A stateful loss is updated from a step's first call.
        """
        logits = self.model.compute_expert_logits(features)
        if self._has_stateful_loss and not self._loss_inputs:
            self._loss_inputs = logits.detach(), features.detach(), target.labels, target.fractions.detach()
        loss = self.loss(logits, target, features)
        if log:
            self.log_term(CLASSIFICATION_TERM, loss)
        return loss
