"""Checks of a training step on Digits-LT: the properties that CUDA graphs need, without a GPU."""

import itertools

import torch
from support import compose_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cmo_bench import build
from cmo_bench.engine.batches import iter_epoch_batches
from cmo_bench.engine.runtime import Runtime
from cmo_bench.jobs import read_dataset

DATASET = read_dataset(compose_config("dataset=digitslt").dataset)


class SingleDeviceCheckMode(TorchDispatchMode):
    """The meta device accepts a CPU tensor in indexing and products. CUDA does not."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        for tensor in tree_leaves((args, kwargs)):
            assert not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.ndim == 0, function
        return function(*args, **(kwargs or {}))


def build_trainer_and_batches(*overrides, device="cpu"):
    config = compose_config("dataset=digitslt", "model=tiny", *overrides)
    trainer = build.build_trainer(config, DATASET, Runtime(device=torch.device("cpu")))
    runtime = Runtime(device=torch.device(device))
    sources = [build.build_source(config, DATASET, runtime.device, spec) for spec in trainer.method.view_specs]
    return trainer, iter_epoch_batches(trainer.planner.plan_epoch(config.trainer.epochs * 5 // 6), sources, runtime)


def assert_step_runs_on_meta_device(*overrides):
    trainer, batches = build_trainer_and_batches(*overrides, device="meta")
    method, batch = trainer.method.to("meta"), next(batches)
    with SingleDeviceCheckMode():
        method(batch).backward()
    assert all(parameter.grad is not None for parameter in method.parameters())


def assert_compiles_fullgraph(*overrides):
    trainer, batches = build_trainer_and_batches(*overrides)
    torch.compiler.reset()
    compiled = torch.compile(trainer.method, fullgraph=True, backend="aot_eager", dynamic=False)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in itertools.islice(batches, 2):
            trainer.executor.pop_logged_terms()
            loss = compiled(batch)
            loss.backward()
            torch.testing.assert_close(loss, trainer.method(batch))
