"""Several jobs in one process, each with its own CUDA stream, so that a GPU executes them concurrently.

ResNet-32 leaves most of a large GPU idle, and separate processes are time-sliced rather than overlapped. The jobs are
greenlets, not threads: each yields only between steps, so none interrupts another's compilation or capture.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from greenlet import getcurrent, greenlet

from cmo_bench.engine.runtime import Runtime


class JobGreenlet(greenlet):
    """Runs jobs one after another, with its own stream and its own state of torch's global generators."""

    def __init__(self, run_jobs: Callable[[], None], device: torch.device) -> None:
        super().__init__(run_jobs)
        self.cpu_rng_state = torch.get_rng_state()
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.cuda_generator = torch.cuda.default_generators[device.index] if self.stream else None
        self.cuda_rng_state = self.cuda_generator.clone_state() if self.cuda_generator else None

    def resume_job(self) -> None:
        with self._install_state():
            self.switch()

    def cancel_job(self) -> None:
        with self._install_state():
            self.throw()

    @contextlib.contextmanager
    def _install_state(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            torch.set_rng_state(self.cpu_rng_state)
            if self.cuda_generator and self.cuda_rng_state:
                stack.enter_context(torch.cuda.stream(self.stream))
                # Swapped by reference, since a captured graph keeps using the state that it was captured with.
                stack.callback(self.cuda_generator.graphsafe_set_state, self.cuda_generator.graphsafe_get_state())
                self.cuda_generator.graphsafe_set_state(self.cuda_rng_state)
            yield
            self.cpu_rng_state = torch.get_rng_state()


def run_interleaved_tasks(
    tasks: Sequence[Callable[[], object]], max_concurrent_jobs: int, device: torch.device
) -> None:
    """Run `tasks`, which call `yield_to_scheduler` between steps. An exception in one cancels the others."""
    pending_tasks = iter(tasks)

    def run_pending_tasks() -> None:
        for task in pending_tasks:
            task()

    # Jobs do not finish in the reverse order of starting, so only an outer scope restores the original settings.
    with Runtime(device=device, compile=True).activate():
        greenlets = [JobGreenlet(run_pending_tasks, device) for _ in range(max_concurrent_jobs)]
        try:
            while running_greenlets := [job_greenlet for job_greenlet in greenlets if not job_greenlet.dead]:
                for job_greenlet in running_greenlets:
                    job_greenlet.resume_job()
        finally:
            for job_greenlet in greenlets:
                job_greenlet.cancel_job()


def yield_to_scheduler() -> None:
    """Suspend the current job, so that the others can run."""
    scheduler = getcurrent().parent
    assert scheduler is not None
    scheduler.switch()
