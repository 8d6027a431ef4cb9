"""Concurrent processes, failing file systems and unusual process environments."""

import contextlib
import errno
import fcntl
import io
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    CLI_COMMAND,
    DIGITS_ARGV,
    get_error_message,
    invoke_cli,
    read_csv,
    read_result,
    run_cli,
    serve_files,
    start_cli_process,
    train_with_cli,
    wait_for_path,
)

from cmo_bench.commands.console import run_with_error_handling
from cmo_bench.datasets.download import download_if_missing
from cmo_bench.engine.runtime import can_run_triton, get_default_worker_count
from cmo_bench.engine.trainer import Trainer
from cmo_bench.launchers import local as launchers
from cmo_bench.reporting.image_grid import Tile, draw_image_grid
from cmo_bench.storage import lock_run_directory, replace_atomically, write_file


def call_before_epoch(monkeypatch, epoch_index, callback):
    train_epoch = Trainer.train_epoch

    def train_after_callback(trainer, epoch, *arguments):
        if epoch == epoch_index:
            callback()
        return train_epoch(trainer, epoch, *arguments)

    monkeypatch.setattr(Trainer, "train_epoch", train_after_callback)


def test_concurrent_writers_use_separate_temporary_files():
    with replace_atomically(Path("run.json")) as temporary_path:
        temporary_path.write_text("first")
        write_file(Path("run.json"), "second")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"run.json": "first"}


def test_resume_removes_stale_temporary_checkpoint():
    directory = train_with_cli(*DIGITS_ARGV)
    (directory / "result.json").unlink()
    with replace_atomically(directory / "checkpoint.pt") as temporary_path:
        temporary_path.write_bytes((directory / "checkpoint.pt").read_bytes())
    temporary_path.write_bytes(b"truncated")
    train_with_cli(*DIGITS_ARGV)
    assert not temporary_path.exists()


@pytest.mark.parametrize("mode", ["sequential", "processes", "interleaved"])
def test_sweep_defers_locked_job_until_lock_is_released(monkeypatch, mode):
    directory = train_with_cli(*DIGITS_ARGV)
    (directory / "result.json").unlink()
    wait_until_unlocked, finished_before_wait = launchers.wait_until_unlocked, []
    if mode == "interleaved":
        monkeypatch.setattr(launchers, "_can_share_gpu", lambda *_: True)
    with contextlib.ExitStack() as lock_stack:
        lock_stack.enter_context(lock_run_directory(directory))

        def release_and_wait(job):
            finished_before_wait.extend(path.parent.name for path in directory.parent.glob("*/result.json"))
            lock_stack.close()
            wait_until_unlocked(job)

        monkeypatch.setattr(launchers, "wait_until_unlocked", release_and_wait)
        result = run_cli("-m", *DIGITS_ARGV, "seed=0,1", "--format=csv", "--jobs", 1 if mode == "sequential" else 2)
    assert finished_before_wait == ["seed1"]
    assert [row["n"] for row in read_csv(result.stdout)] == ["2"]


def test_concurrent_sweeps_share_jobs_and_print_full_table():
    command = [*CLI_COMMAND, "-m", *map(str, DIGITS_ARGV), "trainer.epochs=10", "seed=0,1,2", "--format=csv"]
    processes = [subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(2)]
    outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert [read_csv(stdout)[0]["n"] for stdout, _ in outputs] == ["3", "3"]
    assert sum(stderr.count("Training runs") for _, stderr in outputs) == 3


@pytest.fixture(params=[errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def unsupported_flock(request, monkeypatch):
    def fail_flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", fail_flock)


@pytest.mark.usefixtures("unsupported_flock")
def test_soft_lock_replaces_unsupported_flock():
    directory = train_with_cli(*DIGITS_ARGV)
    (directory / "result.json").unlink()
    with lock_run_directory(directory):
        lock_path = re.search(r"lock file (\S+) exists", get_error_message(*DIGITS_ARGV))[1]
        assert Path(lock_path).is_file()
        assert invoke_cli("-m", *DIGITS_ARGV).exit_status == 1
    assert "Resuming at epoch 2" in run_cli(*DIGITS_ARGV).stderr


@pytest.mark.usefixtures("unsupported_flock")
def test_download_ignores_stale_soft_lock():
    for name in (".archive.lock", ".archive.lock.soft"):
        Path(name).write_text("1\nanother-node\n")
    with serve_files({"archive": b"content"}) as address:
        download_if_missing(f"{address}archive", Path("archive"), lambda _: True)
    assert Path("archive").read_bytes() == b"content"


def test_worker_processes_exit_after_parent_sigkill():
    with start_cli_process("-m", *DIGITS_ARGV, "trainer.epochs=20000", "seed=0,1", "--jobs", "2") as process:
        try:
            for seed in (0, 1):
                wait_for_path(f"runs/*/*/seed{seed}/metrics.csv", process)
            process.kill()
            process.communicate(timeout=60)  # returns once every job has closed the inherited stderr
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert not list(Path().glob("runs/*/*/*/result.json"))


@pytest.mark.parametrize("key", ["tasks_per_node", "nodes"])
def test_launcher_rejects_multiple_tasks_per_job(key):
    message = get_error_message("-m", *DIGITS_ARGV, "hydra/launcher=submitit_local", f"hydra.launcher.{key}=2")
    assert f"{key}=2" in message
    assert "torchrun" in message


def test_multi_task_srun_is_rejected_and_batch_script_is_accepted(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    train_with_cli(*DIGITS_ARGV)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert "torchrun" in get_error_message(*DIGITS_ARGV, "seed=1")


@pytest.mark.parametrize(("overrides", "expected"), [((), 20), (("hydra.launcher.max_num_timeout=0",), 0)])
def test_slurm_timeout_requeues_by_default(monkeypatch, overrides, expected):
    executor_parameters = {}

    def record_parameters(**parameters):
        executor_parameters.update(parameters)
        raise RuntimeError("no cluster")

    monkeypatch.setattr("submitit.AutoExecutor", record_parameters)
    invoke_cli("-m", *DIGITS_ARGV, "hydra/launcher=submitit_slurm", *overrides)
    assert executor_parameters["slurm_max_num_timeout"] == expected


def test_submitit_job_failure_sets_exit_status_and_is_isolated(monkeypatch):
    record_status = """sh -c '"$@"; echo $? >> statuses' sh """
    monkeypatch.setattr(
        "submitit.LocalExecutor._submitit_command_str",
        property(lambda executor: f"{record_status}{sys.executable} -u -m submitit.core._submit {executor.folder}"),
    )
    result = invoke_cli("-m", *DIGITS_ARGV, "optimizer.lr=1e30,0.05", "hydra/launcher=submitit_local", "--format=csv")
    assert result.exit_status == 1
    assert sorted(row["n"] for row in read_csv(result.stdout)) == ["0", "1"]
    logs = [path.read_text() for path in Path().glob("runs/.launcher/**/*_log.out")]
    assert sorted("completed successfully" in text for text in logs) == [False, True]
    for log_path in Path().glob("runs/.launcher/**/*_log.out"):
        with contextlib.suppress(ChildProcessError):
            os.waitpid(int(log_path.name.partition("_")[0]), 0)
    assert sorted(Path("statuses").read_text().split()) == ["0", "1"]


def test_denormals_are_flushed_in_every_thread_during_training_only(monkeypatch):
    def count_denormals():
        return int((torch.full((1 << 20,), 1e-30) * 1e-10).view(torch.int32).count_nonzero())

    thread_count, counts = torch.get_num_threads(), []
    call_before_epoch(monkeypatch, 0, lambda: counts.append(count_denormals()))
    torch.set_num_threads(2)
    try:
        counts.append(count_denormals())  # also starts the worker threads before training
        train_with_cli(*DIGITS_ARGV)
        counts.append(count_denormals())
    finally:
        torch.set_num_threads(thread_count)
    assert counts == [1 << 20, 0, 1 << 20]


def test_threads_and_workers_honor_the_cpu_quota(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert read_result(train_with_cli(*DIGITS_ARGV))["environment"]["threads"] == 1
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)
    assert get_default_worker_count() == 1


@pytest.mark.parametrize("missing_file", [None, "gcc", "Python.h"])
def test_compile_auto_needs_a_c_compiler_and_python_headers(monkeypatch, tmp_path, missing_file):
    for name in {"gcc", "Python.h"} - {missing_file}:
        Path(name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    assert can_run_triton(torch.device("cuda", 0)) == (missing_file is None)


@pytest.mark.parametrize(("policy", "expected"), [(None, "PASSIVE"), ("ACTIVE", "ACTIVE")])
def test_cli_sets_wait_policy_before_importing_torch(monkeypatch, policy, expected):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    if policy:
        monkeypatch.setenv("OMP_WAIT_POLICY", policy)
    script = """
import os, sys
from cmo_bench import cli
from cmo_bench import paper_tables
def print_policy(event, arguments):
    if event == "import" and arguments[0] == "torch":
        print(os.environ.get("OMP_WAIT_POLICY"), flush=True)
        os._exit(0)
print(os.environ.get("OMP_WAIT_POLICY"))
sys.addaudithook(print_policy)
cli.main(["dataset=digitslt"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [str(policy), expected]


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
@pytest.mark.parametrize(
    ("is_terminal", "expected"), [(True, rb"\u732b caf\udce9"), (False, "猫 ".encode() + b"caf\xe9")]
)
def test_stdout_is_escaped_on_a_terminal_and_lossless_when_redirected(encoding, is_terminal, expected):
    class Buffer(io.BytesIO):
        def isatty(self):
            return is_terminal

    with contextlib.redirect_stdout(io.TextIOWrapper(Buffer(), encoding)) as stdout:
        assert run_with_error_handling(lambda argv: print(*argv, end="") or 0, ["猫", "caf\udce9"]) == 0
    assert (stdout.buffer.getvalue(), stdout.encoding) == (expected, encoding)


def test_undecodable_file_name_is_escaped_in_figures():
    for name, caption in {"raw.png": "caf\udce9", "escaped.png": r"caf\xe9"}.items():
        draw_image_grid([Tile(np.zeros((4, 4, 3)), caption)], 1, Path(name), [caption])
    assert Path("raw.png").read_bytes() == Path("escaped.png").read_bytes()


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Make writes fail in the kernel, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        with pytest.MonkeyPatch.context() as patch:
            # An import would leave a truncated .pyc file in site-packages, which breaks every later import.
            patch.setattr(sys, "dont_write_bytecode", True)
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_event_file_write_error_has_no_traceback():
    with limit_file_size(4096):
        message = get_error_message(*DIGITS_ARGV)
    assert re.search("Cannot write .*tfevents.*File too large", message)


@pytest.mark.parametrize("output", ["model.pt2", "model.onnx"])
def test_export_write_error_has_no_traceback(output):
    directory = train_with_cli(*DIGITS_ARGV)
    with limit_file_size(1024):
        message = get_error_message("export", directory, "--trust", "--output", output)
    assert f"{output}: File too large" in message
    assert not list(Path().glob("*model*"))


@pytest.mark.parametrize("sweep_flags", [(), ("-m", "seed=0,1")])
def test_renamed_output_directory_stops_run_and_allows_resume(monkeypatch, sweep_flags):
    with monkeypatch.context() as patch:
        call_before_epoch(patch, 1, lambda: Path("runs").rename("moved"))
        result = invoke_cli(*sweep_flags, *DIGITS_ARGV)
    assert result.exit_status == 1
    assert "was moved or deleted" in result.stderr
    assert not Path("runs").exists()
    assert "Resuming at epoch 1" in run_cli(*DIGITS_ARGV, "out=moved").stderr


def test_run_does_not_write_to_recreated_directory(monkeypatch):
    def recreate_directory():
        (directory,) = Path().glob("runs/*/*/seed0")
        shutil.rmtree(directory)
        directory.mkdir()
        (directory / ".lock").touch()

    call_before_epoch(monkeypatch, 1, recreate_directory)
    assert "was moved or deleted" in get_error_message(*DIGITS_ARGV)
    assert not list(Path().glob("runs/**/checkpoint.pt"))
