"""The run directory: its files, metadata, status and lock."""

import contextlib
import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cmo_bench.errors import UserError, format_error_summary
from cmo_bench.storage import lock_run_directory, write_file

FORMAT_VERSION = 1
RESULT_KEYS = {"test", "validation", "class_counts", "class_names", "parameters", "seconds", "environment"}
# At these values a setting is omitted from the recipe. Add every new setting, so that stored runs keep their hashes.
HASH_OMITTED_DEFAULTS: dict[str, Any] = {
    "trainer.precision": "auto",
    "optimizer.muon_lr": 0,
    "dataset.holdout_version": 1,
    "method": "supervised",
    "method.head_init": "random",
    "method.freeze_batch_norm": False,
    "model.adapter_width": 0,
    "optimizer": "sgd",
    "optimizer.parameter_groups": [],
    "optimizer.sam_radius": 0,
    "optimizer.sam_later_radii": [],
    "dataset.imbalance_profile": "exponential",
    "trainer.drop_last": False,
}


@dataclass(frozen=True, kw_only=True)
class RunMetadata:
    """The content of run.json. A report needs only this and result.json."""

    method: str  # readable, such as bsce-cmo-resnet32-if100-200ep
    hash: str
    seed: int
    recipe: dict[str, Any]  # every setting that affects the result, by dotted key
    data: str  # the dataset's fingerprint
    weights: str | None  # the fingerprint of a source or imported checkpoint
    experiment: str | None
    departures: list[str]  # groups that differ from the method's defaults, and keys that differ from their option's
    version: str | None = None  # of cmo_bench
    source_digest: str | None = None  # several, joined by "+", if the run was resumed with --reuse
    module_digests: dict[str, str] | None = None  # of the custom modules, by path under code/
    command_line: list[str] | None = None  # the arguments of the command that last trained the run
    format: int = FORMAT_VERSION


class RunDirectory:
    def __init__(self, directory: Path) -> None:
        self.path = directory
        self.metadata_file = directory / "run.json"
        self.config_file = directory / "config.yaml"
        self.checkpoint_file = directory / "checkpoint.pt"
        self.metrics_file = directory / "metrics.csv"
        self.predictions_file = directory / "predictions.csv"
        self.trained_on_file = directory / "trained_on.txt"
        self.events_directory = directory / "tensorboard"
        self.code_directory = directory / "code"
        self.log_file = directory / "train.log"
        self.failure_file = directory / "failure.txt"
        self.result_file = directory / "result.json"
        self.corrections_directory = directory / "corrections"

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"RunDirectory({str(self.path)!r})"

    def __truediv__(self, name: str | Path) -> Path:
        return self.path / name

    @classmethod
    def open_finished(cls, path: str | Path) -> "RunDirectory":
        """Return the finished run at `path`, which may also be a recipe's directory with a single seed."""
        run = cls(Path(path).expanduser())
        if not run.metadata_file.is_file():
            metadata_paths = sorted(run.path.glob("seed*/run.json"))
            if len(metadata_paths) != 1:
                example_path = metadata_paths[0].parent if metadata_paths else "runs/<dataset>/<method>/seed0"
                raise UserError(f"{path} is not a run. Give one seed's directory, such as {example_path}.")
            run = cls(metadata_paths[0].parent)
        if not run.is_finished:
            raise UserError(f"{path} has not finished. Repeat its training command to resume it.")
        return run

    @property
    def is_finished(self) -> bool:
        return self.result_file.is_file()

    def has_diverged(self) -> bool:
        return self.is_finished and bool(self.read_result().get("diverged"))

    def get_status(self) -> str:
        if self.is_finished:
            return "diverged" if self.has_diverged() else "finished"
        if self.failure_file.is_file():
            return f"failed: {self.failure_file.read_text(encoding='utf-8', errors='replace').strip()}"
        return "unfinished" if self.checkpoint_file.is_file() else "not started"

    def read_metadata(self) -> RunMetadata:
        try:
            return RunMetadata(**_read_json(self.metadata_file))
        except TypeError:
            raise UserError(f"{self.metadata_file} is damaged: its keys are not those of a run.") from None

    def read_result(self) -> dict[str, Any]:
        return _read_result_file(self.result_file)

    def list_corrections(self) -> list[str]:
        """Return the names of the saved post-hoc corrections, such as logit_adjust-auto."""
        if not self.corrections_directory.is_dir():
            return []
        return sorted(path.stem for path in self.corrections_directory.glob("[!.]*.json"))

    def read_corrected_result(self, name: str) -> dict[str, Any]:
        path = self.corrections_directory / f"{name}.json"
        result = _read_result_file(path)
        if result.get("result_digest") != self._hash_result():
            raise UserError(f"{path} was saved for another result.json. Repeat evaluate --save.")
        return result

    def write_corrected_result(self, name: str, result: dict[str, Any]) -> Path:
        """Store `result` with the training time and a digest of result.json, and return the file's path."""
        path = self.corrections_directory / f"{name}.json"
        training_result = self.read_result()
        result = result | {key: training_result[key] for key in ("seconds", "environment")}
        write_file(path, json.dumps(result | {"result_digest": self._hash_result()}, allow_nan=False) + "\n")
        return path

    def _hash_result(self) -> str:
        """Hash the parsed content, so that a checkout with other line endings has the same digest."""
        return hashlib.sha256(json.dumps(self.read_result(), sort_keys=True).encode()).hexdigest()[:16]

    def write_metadata(self, metadata: RunMetadata) -> None:
        write_file(self.metadata_file, json.dumps(dataclasses.asdict(metadata), indent=1) + "\n")

    def record_failure(self, reason: str) -> None:
        with contextlib.suppress(OSError):  # the reason may be a full disk
            self.failure_file.write_text(reason + "\n", encoding="utf-8", errors="replace")

    def write_result(self, result: dict[str, Any]) -> None:
        write_file(self.result_file, json.dumps({"format": FORMAT_VERSION, **result}, allow_nan=False) + "\n")

    def acquire_lock(self) -> contextlib.AbstractContextManager[None]:
        return lock_run_directory(self.path)


def _read_result_file(path: Path) -> dict[str, Any]:
    result = _read_json(path)
    if missing_keys := sorted(RESULT_KEYS - result.keys()):
        raise UserError(f"{path} is damaged: it lacks {missing_keys[0]}.")
    return result


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {format_error_summary(error)}") from None
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format {version} and this release reads {FORMAT_VERSION}. Upgrade cmo_bench.")
    return content
