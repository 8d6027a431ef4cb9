"""The benchmark baseline: a conventional implementation of CMO.

Per-image Pillow transforms, two DataLoaders, float32, eager, and a device synchronization at each step.
`autocast_dtype` selects the optimized variant, which adds mixed precision, channels_last and torch.compile.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchvision import transforms as T

from cmo_bench import build
from cmo_bench.config.schema import Config
from cmo_bench.datasets.dataset import Dataset, InMemorySplit, Split

TEST_BATCH_SIZE = 100


class BaselineDataset(torch.utils.data.Dataset[tuple[Tensor, int]]):
    def __init__(self, split: Split, transform: Callable[[Image.Image], Tensor]) -> None:
        self.labels, self.transform = split.labels, transform
        self.items: Sequence[Any] = (
            list(split.pixels.transpose(0, 2, 3, 1).copy())
            if isinstance(split, InMemorySplit)
            else [f"{split.root}/{name}" for name in split.get_image_names()]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        item = self.items[index]
        image = Image.open(item).convert("RGB") if isinstance(item, str) else Image.fromarray(item)
        return self.transform(image), int(self.labels[index])


def build_transforms(config: Config) -> tuple[T.Compose, T.Compose]:
    """Return the training transform and the test transform."""
    settings = config.transform
    final_transforms = [T.ToTensor(), T.Normalize(settings.mean, settings.std)]
    if settings.pad is not None:
        return T.Compose(
            [T.RandomCrop(settings.size, settings.pad), T.RandomHorizontalFlip(), *final_transforms]
        ), T.Compose(final_transforms)
    jitter = [T.ColorJitter(*[settings.jitter] * 3, 0)] if settings.jitter else []
    return (
        T.Compose([T.RandomResizedCrop(settings.size), T.RandomHorizontalFlip(), *jitter, *final_transforms]),
        T.Compose([T.Resize(settings.size * 256 // 224), T.CenterCrop(settings.size), *final_transforms]),
    )


class BaselineLoaders:
    def __init__(self, config: Config, dataset: Dataset, worker_count: int, pin_memory: bool = False) -> None:
        train_transform, test_transform = build_transforms(config)
        train_dataset, batch_size = BaselineDataset(dataset.train, train_transform), config.trainer.batch_size
        sampler = WeightedRandomSampler((1 / dataset.class_counts)[dataset.train.labels].tolist(), len(train_dataset))
        options: dict[str, Any] = {
            "num_workers": worker_count,
            "pin_memory": pin_memory,
            "persistent_workers": worker_count > 0,
        }
        self.is_mixing = config.augmentation.operation != "none"
        self.background_loader = DataLoader(train_dataset, batch_size, shuffle=True, **options)
        self.foreground_loader = DataLoader(train_dataset, batch_size, sampler=sampler, **options)
        self.test_loader = DataLoader(BaselineDataset(dataset.test, test_transform), TEST_BATCH_SIZE, **options)

    def iter_batches(self) -> Iterator[tuple[Sequence[Tensor], ...]]:
        """Yield a background batch for each step and, if `is_mixing`, a foreground batch."""
        return zip(self.background_loader, *[self.foreground_loader] * self.is_mixing, strict=True)


class BaselineTrainer:
    def __init__(
        self, config: Config, dataset: Dataset, device: torch.device, autocast_dtype: torch.dtype | None = None
    ) -> None:
        self.device, self.autocast_dtype, self.rng = device, autocast_dtype, np.random.default_rng(0)
        self.loaders = BaselineLoaders(config, dataset, build.resolve_worker_count("auto"), device.type == "cuda")
        classifier = build.build_model(config, len(dataset.class_names))
        head = nn.Linear(classifier.head.weight.shape[2], len(dataset.class_names))
        self.model: Any = nn.Sequential(classifier.backbone, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head).to(device)
        self.memory_format = torch.channels_last if autocast_dtype else torch.contiguous_format
        self.model.to(memory_format=self.memory_format)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9, weight_decay=2e-4)
        self.scaler = torch.GradScaler(device.type, enabled=autocast_dtype == torch.float16)
        torch.backends.cudnn.benchmark = True
        if autocast_dtype:
            self.model = torch.compile(self.model, dynamic=False)

    def compute_logits(self, images: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.autocast_dtype) if self.autocast_dtype else contextlib.nullcontext():
            return self.model(images.contiguous(memory_format=self.memory_format)).float()

    def train_epoch(self) -> float:
        self.model.train()
        total_loss = 0.0
        for batches in self.loaders.iter_batches():
            images, labels, *foreground = (
                tensor.to(self.device, non_blocking=True) for batch in batches for tensor in batch
            )
            if foreground and self.rng.random() < 0.5:
                patches, patch_labels = foreground
                image_size = images.shape[-1]
                half_width = int(image_size * np.sqrt(1 - self.rng.beta(1, 1))) // 2
                y, x = (
                    slice(max(center - half_width, 0), center + half_width)
                    for center in self.rng.integers(image_size, size=2)
                )
                images[..., y, x] = patches[..., y, x]
                patch_fraction, logits = images[0, 0, y, x].numel() / image_size**2, self.compute_logits(images)
                loss = (1 - patch_fraction) * F.cross_entropy(logits, labels) + patch_fraction * F.cross_entropy(
                    logits, patch_labels
                )
            else:
                loss = F.cross_entropy(self.compute_logits(images), labels)
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            total_loss += loss.item()
        return total_loss

    @torch.no_grad()
    def predict_test_split(self) -> NDArray[np.int64]:
        self.model.eval()
        return torch.cat(
            [self.compute_logits(images.to(self.device)).argmax(1).cpu() for images, _ in self.loaders.test_loader]
        ).numpy()
