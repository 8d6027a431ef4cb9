"""Shared test utilities: CLI invocation, and small datasets in the real directory layouts."""

import contextlib
import csv
import functools
import http.server
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from cmo_bench import cli
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.config.overrides import expand_overrides
from cmo_bench.engine.trainer import Trainer

PROJECT_DIRECTORY = Path(__file__).parents[1]
CUSTOM_DIRECTORY = PROJECT_DIRECTORY / "tests" / "custom"
OFFICIAL_VALUES = json.loads((PROJECT_DIRECTORY / "tests" / "official_values.json").read_text())
sys.path.insert(0, str(CUSTOM_DIRECTORY))

TINY_ARGV = ("--config-dir", CUSTOM_DIRECTORY, "model=tiny", "trainer.device=cpu")
DIGITS_ARGV = ("dataset=digitslt", "trainer.epochs=2", *TINY_ARGV)
FILES_ARGV = ("transform.size=16", "trainer.epochs=1", "trainer.workers=0", *TINY_ARGV)
CLI_COMMAND = (sys.executable, "-m", "cmo_bench")


class CommandResult(NamedTuple):
    exit_status: int
    stdout: str
    stderr: str


def invoke_cli(*argv, main=cli.main):
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        exit_status = main([str(argument) for argument in argv])
    return CommandResult(exit_status, stdout.getvalue(), stderr.getvalue())


def run_cli(*argv):
    result = invoke_cli(*argv)
    assert result.exit_status == 0, result.stderr
    return result


def get_error_message(*argv):
    """Assert that the command fails with at most two lines and no traceback, and return those lines."""
    result = invoke_cli(*argv)
    assert result.exit_status != 0, result.stdout
    message = result.stderr[result.stderr.rindex("error: ") :]
    assert len(message.splitlines()) <= 2
    assert "Traceback" not in result.stderr
    return message


def train_with_cli(*argv):
    """Train, and return the run directory."""
    return Path(run_cli(*argv).stdout.splitlines()[-1].removeprefix("run: ")).absolute()


def interrupt_after_first_epoch(monkeypatch, *argv):
    train_epoch = Trainer.train_epoch

    def raise_interrupt(trainer, epoch, on_step):
        if epoch == 1:
            raise KeyboardInterrupt
        return train_epoch(trainer, epoch, on_step)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_epoch", raise_interrupt)
        assert invoke_cli(*argv).exit_status == 130


def compose_config(*argv):
    return ConfigComposer(CUSTOM_DIRECTORY)(expand_overrides(argv)[0])


def read_result(directory):
    return json.loads((directory / "result.json").read_text())


def load_weights(directory):
    return torch.load(directory / "checkpoint.pt", weights_only=True, map_location="cpu")["model"]


def assert_same_weights(actual, expected, tolerance=0.0):
    torch.testing.assert_close(load_weights(actual), load_weights(expected), rtol=tolerance, atol=tolerance)


def assert_same_scores(actual, expected):
    assert actual["per_class"] == expected["per_class"]
    assert actual | {"per_class": 0} == pytest.approx(expected | {"per_class": 0}, abs=1e-3)


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def start_cli_process(*argv):
    """Start the command in a new process group, with this process's thread count."""
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    return subprocess.Popen(
        [*CLI_COMMAND, *map(str, argv)],
        text=True,
        stderr=subprocess.PIPE,
        env=environment,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell ignores it for background jobs
    )


def run_with_torchrun(rank_count, *argv):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(rank_count)]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    interface = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [*launcher, *loopback, "-m", "--", "cmo_bench", *map(str, argv), "out=ranks"]
    process = subprocess.run(command, text=True, capture_output=True, timeout=300, env=os.environ | interface)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("run: ") == 1
    assert "FutureWarning" not in process.stderr
    return Path(process.stdout.splitlines()[-1].removeprefix("run: "))


def wait_for_path(pattern, process):
    while not (paths := list(Path().glob(pattern))):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    return paths[0]


@contextlib.contextmanager
def serve_files(files, truncate=False):
    """Serve `files`, a dict of path to bytes, on the loopback interface. Yields the base URL."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content = files[self.path[1:]]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if truncate else content)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@functools.cache
def load_sample_photos():
    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def create_scene(seed, size=(64, 48)):
    colors = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(colors).resize(size, Image.Resampling.BICUBIC)


def save_scene(path, seed, size=(64, 48)):
    """Save a smooth random scene that is a near-duplicate of no scene with another `seed`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    create_scene(seed, size).save(path)
    return path


def create_image_directory(root, class_counts, first_seed=0):
    """Create a subdirectory of `root` for each class, with `class_counts[name]` images."""
    names = [(name, index) for name, image_count in class_counts.items() for index in range(image_count)]
    for seed, (name, index) in enumerate(names, start=first_seed):
        save_scene(Path(root, name, f"{index}.jpg"), seed)
    return Path(root)


def create_imagenet_tree(root, is_flat=False):
    manifest_lines = {"train": [], "val": [], "test": []}
    for label, (wnid, image_count) in enumerate({"n01440764": 6, "n01443537": 3, "n01484850": 2}.items()):
        for index in range(image_count + 1):
            path = f"train/{wnid}/{wnid}_{index}.JPEG"
            save_scene(root / path, 10 * label + index)
            manifest_lines["train" if index else "val"].append(f"{path} {label}")
        name = f"ILSVRC2012_val_{label:08}.JPEG"
        save_scene(root / "val" / ("" if is_flat else wnid) / name, 50 + label)
        manifest_lines["test"].append(f"val/{wnid}/{name} {label}")
    for split, lines in manifest_lines.items():
        (root / f"ImageNet_LT_{split}.txt").write_text("\n".join(lines) + "\n")
    return root


def create_inaturalist_tree(root, manifest_format="json"):
    for split, class_counts in {"train": (5, 3, 2), "val": (1, 1, 1)}.items():
        labels = np.repeat(range(3), class_counts).tolist()
        paths = [f"train_val2018/Aves/{label}/{split}{i}.jpg" for i, label in enumerate(labels)]
        for seed, path in enumerate(paths):
            save_scene(root / path, seed + 20 * (split == "val"))
        if manifest_format == "json":
            content = {
                "images": [{"id": 100 + i, "file_name": path} for i, path in enumerate(paths)][::-1],
                "annotations": [{"image_id": 100 + i, "category_id": label} for i, label in enumerate(labels)],
                "categories": [{"id": label, "name": f"XQ{label}"} for label in range(3)],
            }
            (root / f"{split}2018.json").write_text(json.dumps(content))
        else:
            lines = (f"{path} {label}\n" for path, label in zip(paths, labels, strict=True))
            (root / f"iNaturalist18_{split}.txt").write_text("".join(lines))
    return root


def build_cifar_files(class_count, images_per_class):
    """The files of a CIFAR-100 archive. An image's first two bytes encode its index."""

    def build_split(image_count):
        data = np.zeros((image_count, 3072), np.uint8)
        data[:, 0], data[:, 1] = np.divmod(np.arange(image_count), 256)
        return {"data": data, "fine_labels": (np.arange(image_count) * 7 % class_count).tolist()}

    meta = {"fine_label_names": [f"class{label}" for label in range(class_count)]}
    content = {"train": build_split(class_count * images_per_class), "test": build_split(2 * class_count), "meta": meta}
    return {name: pickle.dumps(value, protocol=4) for name, value in content.items()}


class CodeExecutionPayload:
    """Creates the directory `path` when unpickled, to detect code execution."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
