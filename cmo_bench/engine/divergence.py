"""Detect a run that diverged without reaching NaN, from its training loss alone.

Losses have different scales, and some change scale during a run. Each epoch is therefore compared with the
chance loss: the value of the same loss function, at the same progress, for logits that ignore the image.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from cmo_bench.engine.epoch_plan import EpochPlan
from cmo_bench.engine.trainer import Trainer

EXPLOSION_FACTOR = 3  # times the larger of the chance loss and the first step's loss
FEATURE_SCALE_TOLERANCE = 1000  # how far real features may move a loss from its value for features of 1
RECOVERY_MARGIN = 0.05  # the fraction by which a recovered run is below the best constant prediction's loss
SUSTAINED_RISE = 0.5  # as a fraction of the chance loss
MIN_SUSTAINED_EPOCHS = 5
LABEL_SAMPLE_SIZE = 1024


def detect_divergence(trainer: Trainer, losses: Sequence[float]) -> bool:
    """Whether the loss exploded or stayed high, and training ended no better than a constant prediction."""
    planner, head = trainer.planner, trainer.model.head.weight
    zero_logits = head.new_zeros(len(trainer.dataset.class_names))
    compute_loss = _build_constant_loss(trainer, planner.plan_epoch(planner.epochs - 1), planner.batch_size)
    chance_losses: dict[int, float] = {}
    feature_losses: list[float] = []
    with torch.no_grad():
        for epoch, loss in enumerate(losses):
            progress = (epoch + 1 - 0.5 / planner.steps_per_epoch) / planner.epochs
            chance_loss, doubled_feature_loss = (
                compute_loss(zero_logits, progress, feature_value).item() for feature_value in (1.0, 2.0)
            )
            if math.isclose(chance_loss, doubled_feature_loss, rel_tol=1e-4):
                chance_losses[epoch] = chance_loss
            else:
                feature_losses.append(loss)
    # A loss that depends on the features, as IB's second phase does, has no exact chance level.
    if feature_losses:
        # Two epochs, since the first may be partly on the previous scale.
        reference_loss = min(max(feature_losses[:2]), FEATURE_SCALE_TOLERANCE * abs(chance_loss))
        if has_exploded(feature_losses[-1], reference_loss):
            return True
    initial_loss = -math.inf if trainer.initial_loss is None else trainer.initial_loss
    has_spike = any(
        has_exploded(losses[epoch], max(chance_loss, initial_loss)) for epoch, chance_loss in chance_losses.items()
    )
    if not has_spike and not _has_sustained_rise(losses, chance_losses, trainer.initial_loss):
        return False
    last_epoch = max(chance_losses)
    constant_loss = _minimize_constant_loss(trainer, planner.plan_epoch(last_epoch), zero_logits)
    return losses[last_epoch] > constant_loss - RECOVERY_MARGIN * abs(constant_loss)


def has_exploded(loss: float, reference_loss: float) -> bool:
    """Uses a difference and not a ratio, since `reference_loss` can be negative or near 0."""
    return loss - reference_loss > (EXPLOSION_FACTOR - 1) * max(abs(reference_loss), 1)


def _has_sustained_rise(losses: Sequence[float], chance_losses: dict[int, float], initial_loss: float | None) -> bool:
    """A cosine head bounds the loss. It cannot explode, but stays well above its start in most epochs."""
    if 0 not in chance_losses:
        return False
    start_loss = losses[0] if initial_loss is None else min(losses[0], initial_loss)
    start_excess = max(start_loss - chance_losses[0], 0)
    epoch_count = sum(
        losses[epoch] - chance_loss - start_excess > SUSTAINED_RISE * max(abs(chance_loss), 1)
        for epoch, chance_loss in chance_losses.items()
    )
    return epoch_count >= max(MIN_SUSTAINED_EPOCHS, len(chance_losses) / 2)


def _build_constant_loss(trainer: Trainer, plan: EpochPlan, label_count: int) -> Callable[..., Tensor]:
    """The loss on a sample of the epoch's labels, as a function of the logits [C] that all images share."""
    method, view, head = trainer.method, plan.views[0], trainer.model.head.weight
    indices = np.linspace(0, view.labels.shape[1] - 1, min(label_count, view.labels.shape[1])).astype(int)
    labels = torch.from_numpy(view.labels[:, indices]).to(head.device)
    # NaN marks fractions that the mixer computes from pixels.
    fractions = torch.from_numpy(view.mix_params.label_fractions[:, indices]).to(head).nan_to_num(1 / len(labels))
    shape = (len(head), len(indices))  # experts and images

    def compute_loss(logits: Tensor, progress: float, feature_value: float = 1.0) -> Tensor:
        target = method.build_target(labels, fractions, head.new_tensor(progress))
        features = head.new_full((*shape, head.shape[2]), feature_value)
        return method.loss(logits.expand(*shape, -1), target, features)

    return compute_loss


def _minimize_constant_loss(trainer: Trainer, plan: EpochPlan, initial_logits: Tensor) -> float:
    """The loss that a network with dead units converges to: it can still learn the label frequencies."""
    compute_loss = functools.partial(
        _build_constant_loss(trainer, plan, LABEL_SAMPLE_SIZE), progress=float(plan.progress[-1])
    )
    logits = initial_logits.clone().requires_grad_()
    optimizer, losses = torch.optim.Adam([logits], lr=0.2), []
    for _ in range(100):
        loss = compute_loss(logits)
        (logits.grad,) = torch.autograd.grad(loss, logits)
        optimizer.step()
        losses.append(loss.item())
    return min(losses)
