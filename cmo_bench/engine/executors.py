"""How a training step is executed: eagerly, compiled, or from a CUDA graph."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map

from cmo_bench.engine.runtime import Runtime
from cmo_bench.errors import UserError
from cmo_bench.methods import Batch, Method
from cmo_bench.optim.sam import SharpnessPerturbation
from cmo_bench.term_logging import TermLogger

Terms = dict[str, Tensor]  # scalars by name: "loss" and those that were logged


def create_executor(
    method: Method,
    optimizer: torch.optim.Optimizer,
    runtime: Runtime,
    batch_size: int,
    steps_per_epoch: int,
    perturbation: SharpnessPerturbation | None = None,
) -> "StepExecutor":
    if runtime.use_cuda_graph:
        executor: StepExecutor = CudaGraphExecutor(method, optimizer, runtime, batch_size, steps_per_epoch)
    else:
        executor = (CompiledExecutor if runtime.compile else StepExecutor)(method, optimizer, runtime)
    executor.perturbation = perturbation
    return executor


class StepExecutor:
    """Run the forward pass, the backward pass and the optimizer step eagerly."""

    perturbation: SharpnessPerturbation | None = None  # with SAM, both passes run twice

    def __init__(self, method: Method, optimizer: torch.optim.Optimizer, runtime: Runtime) -> None:
        self.method, self.optimizer = method, optimizer
        self.scaler = torch.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)
        self.forward: Callable[[Batch], Tensor] = DistributedDataParallel(method) if runtime.world_size > 1 else method
        self.term_loggers = [module for module in method.modules() if isinstance(module, TermLogger)]
        # torch's fused optimizers read the learning rate from a device tensor. Others expect a number.
        self.has_tensor_lr = bool(optimizer.defaults.get("fused"))

    def __call__(self, batch: Batch, learning_rates: Tensor) -> Terms:
        """Train on `batch` with `learning_rates` [groups]. The next call may overwrite the returned tensors."""
        for group, lr in zip(self.optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = lr if self.has_tensor_lr else lr.item()
        self.pop_logged_terms()  # from outside a step
        loss = self.compute_loss(batch)
        if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
            raise UserError(f"{type(self.method).__name__}.forward must return a scalar tensor with a gradient.")
        self.scaler.scale(loss).backward()
        terms = self.pop_logged_terms()
        if self.perturbation:
            with self.perturbation.perturb_parameters(batch.progress, may_overflow=self.scaler.is_enabled()):
                self.scaler.scale(self.compute_loss(batch)).backward()
            self.pop_logged_terms()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        with torch.no_grad():
            self.method.update_loss_state(batch)
            self.method.finish_step(batch)
        return {"loss": loss.detach(), **terms, **self.pop_logged_terms()}

    def pop_logged_terms(self) -> Terms:
        terms = {name: value for logger in self.term_loggers for name, value in logger.logged_terms.items()}
        for logger in self.term_loggers:
            logger.logged_terms.clear()
        return terms

    def compute_loss(self, batch: Batch) -> Tensor:
        return self.forward(batch)

    def close(self) -> None:
        """Release what the next job of a sweep cannot reuse."""


class CompiledExecutor(StepExecutor):
    """Compile the method's whole forward pass. Python side effects in custom code still happen at every step."""

    def __init__(self, method: Method, optimizer: torch.optim.Optimizer, runtime: Runtime) -> None:
        super().__init__(method, optimizer, runtime)
        # DDP's hooks split the graph, so torch's CUDA graphs are for a single device only.
        mode = "reduce-overhead" if runtime.device.type == "cuda" and runtime.world_size == 1 else None
        self.forward = torch.compile(self.forward, mode=mode, dynamic=False)

    def __call__(self, batch: Batch, learning_rates: Tensor) -> Terms:
        torch.compiler.cudagraph_mark_step_begin()
        return super().__call__(batch, learning_rates)

    def close(self) -> None:
        torch.compiler.reset()  # the only way to free the memory pools of torch's CUDA graphs


class CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    terms: Terms


class CudaGraphExecutor(StepExecutor):
    """Capture the whole step, optimizer included, and replay it with one launch.

    ResNet-32's step is hundreds of kernels of a few microseconds, which Python cannot launch as fast as they run.
    A replay runs no Python, so the step must depend on tensors alone. The warm-up must include every batch size.
    """

    def __init__(
        self,
        method: Method,
        optimizer: torch.optim.Optimizer,
        runtime: Runtime,
        batch_size: int,
        warmup_step_count: int,
    ) -> None:
        super().__init__(method, optimizer, runtime)
        self.batch_size, self.warmup_step_count, self.is_compiled = batch_size, warmup_step_count, runtime.compile
        self.graphs: dict[int, CapturedGraph] = {}  # by batch size
        self.memory_pool = torch.cuda.graph_pool_handle()
        if runtime.compile:
            # The rest of the step is a few kernels. Without it, one compilation serves all jobs with this network.
            method.model.backbone.compile(dynamic=False)

    def __call__(self, batch: Batch, learning_rates: Tensor) -> Terms:
        if self.warmup_step_count:
            self.warmup_step_count -= 1
            return super().__call__(batch, learning_rates)
        if batch.size not in self.graphs:
            self.graphs[batch.size] = self._capture_graph(batch, learning_rates)
        graph, inputs, terms = self.graphs[batch.size]
        torch._foreach_copy_(inputs, [*batch.list_tensors(), learning_rates])
        graph.replay()
        return terms

    def compute_loss(self, batch: Batch) -> Tensor:
        # Compiling for an epoch's one partial batch would take longer than it saves.
        skips_compilation = self.is_compiled and batch.size < self.batch_size
        with torch.compiler.set_stance("force_eager") if skips_compilation else contextlib.nullcontext():
            return self.forward(batch)

    def _capture_graph(self, batch: Batch, learning_rates: Tensor) -> CapturedGraph:
        graph = torch.cuda.CUDAGraph()
        batch, learning_rates = tree_map(torch.clone, (batch, learning_rates))
        # In the default mode, a loader thread that pins memory would invalidate the capture.
        with torch.cuda.graph(graph, self.memory_pool, torch.cuda.current_stream(), capture_error_mode="thread_local"):
            terms = super().__call__(batch, learning_rates)
        return CapturedGraph(graph, [*batch.list_tensors(), learning_rates], terms)

    def close(self) -> None:
        self.graphs.clear()
