"""The trainer: one epoch of training, evaluation, and the state of a checkpoint."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from cmo_bench.datasets.dataset import Dataset, FileSplit
from cmo_bench.engine.batches import iter_epoch_batches
from cmo_bench.engine.distributed import ProcessGroup
from cmo_bench.engine.epoch_plan import EpochPlanner, RandomStream
from cmo_bench.engine.evaluation import get_evaluation_batch_size, iter_split_batches, predict_dataset, predict_split
from cmo_bench.engine.executors import create_executor
from cmo_bench.engine.features import FeatureExtractor
from cmo_bench.engine.runtime import Runtime, seed_generators
from cmo_bench.errors import NAN_LOSS_MESSAGE, UserError
from cmo_bench.kernels.dispatch import KernelDispatcher
from cmo_bench.methods.base import CLASSIFICATION_TERM, Method
from cmo_bench.metrics import Predictions
from cmo_bench.models.classifier import Classifier, to_channels_last
from cmo_bench.models.resnet32 import ResNet32
from cmo_bench.optim.sam import SharpnessPerturbation
from cmo_bench.probing.calibration import fit_temperature
from cmo_bench.probing.cross_validation import SELECTION_IMAGE_COUNT
from cmo_bench.probing.solvers import get_chunk_size
from cmo_bench.schedule import Schedule
from cmo_bench.sources.base import ImageSource

# These depend on the step or the device, and are not restored from a checkpoint.
TRANSIENT_GROUP_KEYS = ("params", "lr", "fused", "capturable", "foreach")


class Trainer:
    def __init__(
        self,
        *,
        method: Method,
        optimizer: torch.optim.Optimizer,
        schedule: Schedule,
        base_lr: float,
        planner: EpochPlanner,
        dataset: Dataset,
        sources: Sequence[ImageSource],
        runtime: Runtime,
        create_extractor: Callable[[Classifier], FeatureExtractor],
        perturbation: SharpnessPerturbation | None = None,
    ) -> None:
        """`sources` has one entry for each of the method's views. The first also serves evaluation."""
        self.create_extractor, self.temperature = create_extractor, 1.0
        self.method, self.model, self.optimizer, self.schedule = method, method.model, optimizer, schedule
        self.planner, self.dataset, self.sources, self.runtime = planner, dataset, sources, runtime
        self.model_parameters, self.model_modules = list(self.model.parameters()), list(self.model.modules())
        self.training_flags: list[bool] = []  # of `model_modules`, after the last call of `model.train`
        self.base_lr = base_lr  # before any group's lr_scale
        self.group_lrs = np.array([group["lr"] for group in optimizer.param_groups])
        uses_dispatcher = runtime.kernels == "triton" and type(self.model.backbone) is ResNet32
        self.kernel_dispatcher = KernelDispatcher(self.model.backbone, runtime.dtype) if uses_dispatcher else None
        self.executor = create_executor(
            method, optimizer, runtime, planner.batch_size, planner.steps_per_epoch, perturbation
        )
        self.initial_loss: float | None = None  # the classification loss of the first step, before any update

    @functools.cached_property
    def _initial_extractor(self) -> FeatureExtractor:
        return self.create_extractor(self.model.copy_for_inference())

    @torch.no_grad()
    def initialize_model(self) -> None:
        """Let the method set the initial weights from the backbone's features."""
        self.temperature = self.method.initialize_model(
            lambda split_name: self._initial_extractor.load_features(split_name), self.planner.seed
        )
        if self.planner.epochs:
            vars(self).pop("_initial_extractor", None)  # frees its copy of the backbone
        if self.runtime.world_size > 1:
            for parameter in self.method.parameters():
                distributed.broadcast(parameter, src=0)

    def train_epoch(self, epoch: int, on_step: Callable[[], object] = lambda: None) -> dict[str, float]:
        """Train for one epoch and return its mean terms. The host waits for the device only after the last step."""
        plan, runtime = self.planner.plan_epoch(epoch), self.runtime
        dropout_seed = int(self.planner.create_rng(epoch, RandomStream.DROPOUT).integers(2**62))
        seed_generators(dropout_seed + runtime.rank, runtime.device)
        lr_factors = self.schedule.compute_lr_factors(plan.progress)
        lrs = np.outer(lr_factors, self.group_lrs)
        step_lrs = torch.from_numpy(lrs).float().to(runtime.device if self.executor.has_tensor_lr else "cpu")
        self._set_training_mode()
        with torch.no_grad():
            self.method.start_epoch(epoch)

        sums: dict[str, Tensor] = collections.defaultdict(lambda: torch.zeros((), device=runtime.device))
        image_counts: dict[str, int] = collections.defaultdict(int)
        first_loss = None
        for batch, learning_rates in zip(iter_epoch_batches(plan, self.sources, runtime), step_lrs, strict=True):
            terms = self.executor(batch, learning_rates)
            batch_size = batch.size
            for name, value in terms.items():
                sums[name].add_(value, alpha=batch_size)
                image_counts[name] += batch_size
            if epoch == 0 and first_loss is None:
                first_loss = terms.get(CLASSIFICATION_TERM, terms["loss"]).clone()
            on_step()
            if runtime.yield_control:
                runtime.yield_control()

        # The last update can make the weights non-finite after the last loss was computed.
        with torch.no_grad():
            weight_norm = torch.stack(torch._foreach_norm(tuple(self.model_parameters))).norm()
        self._wait_for_device()
        means = {name: self._average_over_ranks(total) / image_counts[name] for name, total in sums.items()}
        if first_loss is not None:
            self.initial_loss = self._average_over_ranks(first_loss)
        if not math.isfinite(means["loss"]) or not math.isfinite(self._average_over_ranks(weight_norm)):
            checkpoint_note = " The last checkpoint is kept." if epoch else ""
            raise UserError(f"{NAN_LOSS_MESSAGE} in epoch {epoch}.{checkpoint_note} Try a lower optimizer.lr.")
        lr = float(lr_factors[0] * self.base_lr)
        return {"loss": means["loss"], "lr": lr, "mixed": float(plan.is_mixed.mean())} | means

    def get_used_kernels(self) -> str:
        """What has run the backbone's training passes, which can differ from the requested `runtime.kernels`."""
        return self.kernel_dispatcher.get_used_kernels() if self.kernel_dispatcher else "torch"

    def _set_training_mode(self) -> None:
        """Only the model's mode is set, so that a method's teacher can stay in evaluation mode."""
        if self.training_flags != [module.training for module in self.model_modules]:  # `train` is slow
            self.model.train()
            self.training_flags = [module.training for module in self.model_modules]

    def _wait_for_device(self) -> None:
        """Let interleaved jobs run until this job's stream is idle, since reading a value would block them all."""
        runtime = self.runtime
        while runtime.yield_control and runtime.device.type == "cuda" and not torch.cuda.current_stream().query():
            runtime.yield_control()

    def _average_over_ranks(self, value: Tensor) -> float:
        return sum(self.runtime.all_gather_object(value.item())) / self.runtime.world_size

    def predict_evaluation_splits(self) -> dict[str, Predictions]:
        if self.runtime.world_size > 1:  # evaluate the BatchNorm statistics that rank 0 saves
            for buffer in self.model.buffers():
                distributed.broadcast(buffer, src=0)
        if not self.planner.epochs:
            return {name: self._predict_from_features(name) for name in self.dataset.evaluation_splits}
        model = self.model.copy_for_inference()
        return predict_dataset(
            lambda images: model(images) / self.temperature,
            self.sources[0],
            self.dataset,
            self.planner.image_size,
            self.runtime,
        )

    def _predict_from_features(self, split_name: str) -> Predictions:
        """Without training steps the backbone is the initial one, whose features are cached."""
        split = self._initial_extractor.load_features(split_name)
        assert split
        return predict_split(
            lambda features: self.model.compute_expert_logits(features).mean(0) / self.temperature,
            split.features.split(get_chunk_size(len(self.dataset.class_names)), dim=1),
            ProcessGroup(),  # every rank has all the features
        )

    @torch.no_grad()
    def calibrate_model(self) -> None:
        """Fit the temperature on the validation split of a user's images, if there is one."""
        if not (self.dataset.is_custom and (validation := self.dataset.validation)):
            return
        model, size = self.model.copy_for_inference(), self.planner.image_size
        rows = np.sort(np.random.default_rng(0).permutation(len(validation.labels))[:SELECTION_IMAGE_COUNT])
        batch_size = get_evaluation_batch_size(size, self.runtime.device)
        batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
        image_batches = self.sources[0].iter_evaluation_batches("validation", batches)
        logits = torch.cat([model(to_channels_last(images / 255)).cpu() for images in image_batches])
        calibration = fit_temperature(logits, torch.from_numpy(validation.labels[rows]))
        self.temperature = self.runtime.broadcast_object(calibration.temperature)

    def validate_evaluation_images(self) -> None:
        """Decode every evaluation file that the dataset's reader has not, and raise `UserError` for a corrupt one."""
        error_message, image_size = None, self.planner.image_size
        try:
            for name, split in self.dataset.evaluation_splits.items():
                if isinstance(split, FileSplit) and not split.scan:
                    for _ in iter_split_batches(self.sources[0], name, len(split.labels), image_size, self.runtime):
                        pass
        except UserError as error:
            error_message = str(error)
        # Raised on every rank, so that rank 0 can record it.
        if error_message := next(filter(None, self.runtime.all_gather_object(error_message)), None):
            raise UserError(error_message)

    def state_dict(self) -> dict[str, Any]:
        """The tensors are the live parameters and buffers, not detached."""
        module_states: dict[str, dict[str, Any]] = {"model": {}, "loss": {}, "method": {}}
        for key, value in self.method.state_dict(keep_vars=True).items():
            prefix, _, name = key.partition(".")
            section, name = (prefix, name) if prefix in ("model", "loss") else ("method", key)
            module_states[section][name] = value
        optimizer_state = self.optimizer.state_dict()
        return {
            **module_states,
            "optimizer": optimizer_state["state"],
            "optimizer_groups": [
                {key: value for key, value in group.items() if key not in TRANSIENT_GROUP_KEYS}
                for group in optimizer_state["param_groups"]
            ],
            "scaler": self.executor.scaler.state_dict(),
            "initial_loss": self.initial_loss,
            "temperature": self.temperature,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        nested_state = {f"{name}.{key}": value for name in ("model", "loss") for key, value in state[name].items()}
        self.method.load_state_dict(nested_state | state.get("method", {}))
        groups = self.optimizer.state_dict()["param_groups"]
        for group, stored_group in zip(groups, state.get("optimizer_groups", []), strict=False):
            group.update(stored_group)
        self.optimizer.load_state_dict({"param_groups": groups, "state": state["optimizer"]})
        self.initial_loss = state.get("initial_loss")
        self.temperature = state.get("temperature", 1.0)
        if state["scaler"]:
            self.executor.scaler.load_state_dict(state["scaler"])

    def close(self) -> None:
        for source in self.sources:
            source.close()
        self.executor.close()
