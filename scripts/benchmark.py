"""Time each feature and its baseline in one run, and print a Markdown table."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import benchmark_data
import workloads
from timing import (
    TABLE_HEADER,
    TableRow,
    format_comparison,
    format_median_range,
    format_row,
    measure_peak_memory,
    time_command,
)

from cmo_bench import build
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.config.groups import list_group_options
from cmo_bench.engine.runtime import get_default_worker_count, resolve_runtime
from cmo_bench.jobs import make_job, read_dataset
from cmo_bench.reporting.run_groups import find_runs
from cmo_bench.runs import RunDirectory

# Accuracy of CE by augmentation: means of three seeds, from naver-ai/cmo issue 4.
OFFICIAL_ACCURACIES = {"none": 38.5, "cmo": 42.1}
MAX_ACCURACY_GAP = 1.5
PRETRAINED_MODEL_NAMES = ("convnext_tiny.fb_in22k", "vit_small_patch14_dinov2.lvd142m")  # of the probe, and of LIFT
METHOD_OVERRIDES = (
    *(f"method={name}" for name in ("bcl", "proco", "glmc")),
    *("loss=vs", "experiment=sam", "experiment=mislas_stage1"),
)
GPU_ONLY_SECTIONS = ("kernels", "cold_run", "whole_runs")


class Benchmark:
    """Each `measure_*` method yields the table rows of one section."""

    def __init__(self, options: argparse.Namespace, temporary_directory: Path) -> None:
        self.is_small, self.trial_count, self.temporary_directory = options.small, options.trials, temporary_directory
        self.runs_directory = options.runs or temporary_directory / "full_runs"
        self.runtime = resolve_runtime(options.device)
        self.is_cuda = self.runtime.device.type == "cuda"
        self.device_override = f"trainer.device={options.device}"
        dataset_override = "dataset=digitslt" if self.is_small else f"dataset.root={options.data}"
        self.in_memory_overrides = [self.device_override, dataset_override, "trainer.epochs=200"]
        self.epoch_count = 2 if self.is_small else 200
        self.full_run_overrides = [*self.in_memory_overrides, f"trainer.epochs={self.epoch_count}"]
        self.full_run_overrides += [f"trainer.kernels={options.kernels}", f"out={self.runs_directory}"]
        # Initially empty, so that the first full run includes compilation.
        cache_variables = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")
        self.cache_environment = {name: str(temporary_directory / name.lower()) for name in cache_variables}
        self.image_paths = benchmark_data.find_sample_images(options.photos)
        self.epoch_measurements: dict[str, workloads.Measurement] = {}

    def describe_environment(self) -> str:
        environment = self.runtime.get_environment_info()
        return (
            f"{environment['device_name']}, {environment['threads']} threads, torch {environment['torch']}.\n"
            f"Median (minimum–maximum) of {self.trial_count} trials."
        )

    def measure_kernels(self) -> Iterator[TableRow]:
        """On a CPU, both values of trainer.kernels run torch eagerly."""
        cases: dict[str, tuple[workloads.Workload, list[str]]] = {
            name: (workloads.build_step_trial, [*self.in_memory_overrides, f"trainer.kernels={name}"])
            for name in ("triton", "torch")
        }
        cases["baseline"] = (workloads.build_baseline_trial, self.in_memory_overrides)
        measurements = workloads.compare_workloads(cases, self.trial_count)
        self.epoch_measurements |= measurements
        descriptions = {"triton": "Triton kernels", "torch": "torch.compile with CUDA graphs"}
        triton_milliseconds, torch_milliseconds = (
            [1000 * seconds for seconds in measurements[name].get_durations("step")] for name in descriptions
        )
        description = f"A step: {' against '.join(descriptions.values())}"
        yield format_comparison(description, triton_milliseconds, torch_milliseconds, " ms")
        for name, description in descriptions.items():
            candidate, baseline = (measurements[key].get_durations("train", "test") for key in (name, "baseline"))
            yield format_comparison(
                f"Epoch and test pass: {description} against the conventional loop", candidate, baseline
            )

    def measure_epoch(self) -> Iterator[TableRow]:
        cases = {
            "candidate": (workloads.build_trainer_trial, self.in_memory_overrides),
            "baseline": (workloads.build_baseline_trial, self.in_memory_overrides),
            "unmixed": (workloads.build_trainer_trial, [*self.in_memory_overrides, "augmentation=none"]),
        }
        if self.is_cuda:
            cases["optimized"] = (workloads.build_optimized_baseline_trial, self.in_memory_overrides)
        measurements = workloads.compare_workloads(cases, self.trial_count)
        self.epoch_measurements |= measurements

        def compare_with(name: str, description: str, *phases: str) -> TableRow:
            candidate, baseline = measurements["candidate"], measurements[name]
            return format_comparison(description, candidate.get_durations(*phases), baseline.get_durations(*phases))

        yield compare_with("baseline", "Epoch and test pass, against the conventional loop")
        for phase in ("train", "test"):
            yield compare_with("baseline", f"… of which {phase}", phase)
        if self.is_cuda:
            yield compare_with("optimized", "… against the optimized loop")
        yield compare_with("unmixed", "Epoch with CMO, against no mixing", "train")
        overheads = {
            name: f"{measurement.startup_seconds - statistics.median(measurement.get_durations()):.1f} s"
            for name, measurement in measurements.items()
        }
        suffix = f", optimized {overheads['optimized']}" if self.is_cuda else ""
        yield TableRow("Start-up and compilation", overheads["candidate"], overheads["baseline"] + suffix)

    def measure_memory(self) -> Iterator[TableRow]:
        overrides = (*self.in_memory_overrides, "trainer.epochs=2", f"out={self.temporary_directory / 'memory'}")
        yield TableRow("Peak host memory of a two-epoch run", measure_peak_memory(*overrides))

    def measure_mixers(self) -> Iterator[TableRow]:
        """A mixer costs less than the noise of an epoch's duration, so time it with a stub backbone."""
        epoch_seconds = self._get_epoch_seconds("unmixed", "train")
        overrides = [f"augmentation={name}" for name in list_group_options("augmentation") if name != "none"]
        unmixed_seconds = self._time_training(workloads.build_stub_backbone_trial, "augmentation=none")
        for override in [*overrides, "transform=strong"]:
            added_seconds = self._time_training(workloads.build_stub_backbone_trial, override) - unmixed_seconds
            yield TableRow(
                f"Added by {override}" + " with CMO" * override.startswith("transform"),
                f"{added_seconds:.3f} s",
                f"epoch {epoch_seconds:.3g} s",
                f"{added_seconds / epoch_seconds:+.1%}",
            )

    def measure_methods(self) -> Iterator[TableRow]:
        """Each method has its own recipe's batch size and views."""
        overrides = ["augmentation=none", *METHOD_OVERRIDES]
        reference_seconds, *durations = (self._time_training(workloads.build_subset_trial, name) for name in overrides)
        for override, seconds in zip(METHOD_OVERRIDES, durations, strict=True):
            yield TableRow(
                f"Training on 1,000 images with {override}",
                f"{seconds:.3g} s",
                f"cross-entropy {reference_seconds:.3g} s",
                f"{seconds / reference_seconds:.2f} times as long",
            )

    def measure_jpeg_pipeline(self) -> Iterator[TableRow]:
        image_count = 64 if self.is_small else 512
        large_paths = benchmark_data.write_resized_images(self.image_paths, self.temporary_directory / "800px", 800)
        for name, image_paths, jitter in (("ImageNet", self.image_paths, 0.4), ("iNaturalist", large_paths, 0)):
            root = benchmark_data.create_image_dataset(self.temporary_directory / name, image_paths, image_count)
            overrides = ["dataset=inat2018", f"dataset.root={root}", f"transform.jitter={jitter}", "trainer.device=cpu"]
            overrides += ["trainer.workers=0", "trainer.batch_size=32"]
            cases = {
                "decoding": (workloads.build_decoding_trial, overrides),
                "pipeline": (workloads.build_pipeline_trial, overrides),
                "baseline": (workloads.build_baseline_pipeline_trial, overrides),
            }
            measurements = workloads.compare_workloads(cases, self.trial_count).values()
            decoding, pipeline, baseline = (measurement.get_durations() for measurement in measurements)
            description = f"JPEG workers, {image_count} samples on one core, {name}'s size and recipe"
            yield format_comparison(description, decoding, baseline)
            yield format_comparison("… with the device's flip and jitter on that core too", pipeline, baseline)

    def measure_resnet50(self) -> Iterator[TableRow]:
        image_count, batch_size, image_size = (
            (32, 8, 64) if self.is_small else (6400, 128, 224) if self.is_cuda else (64, 16, 224)
        )
        root = benchmark_data.create_image_dataset(self.temporary_directory / "resnet50", self.image_paths, image_count)
        overrides = [self.device_override, "dataset=inat2018", f"dataset.root={root}", "transform.jitter=0.4"]
        overrides += ["optimizer.lr=0.001", f"trainer.batch_size={batch_size}", f"transform.size={image_size}"]
        cases = {
            "candidate": (workloads.build_trainer_trial, overrides),
            "baseline": (workloads.build_baseline_trial, overrides),
        }
        measurements = workloads.compare_workloads(cases, self.trial_count).values()
        candidate, baseline = (measurement.get_durations("train") for measurement in measurements)
        yield format_comparison(f"ResNet-50 with CMO, {image_count} JPEGs", candidate, baseline)

    def measure_pretrained(self) -> Iterator[TableRow]:
        """Random weights take as long to run as pretrained ones, and need no download."""
        image_count, image_size = (60, 32) if self.is_small else (2000, 224) if self.is_cuda else (200, 224)
        probe_model, lift_model = ("test_convnext", "test_vit") if self.is_small else PRETRAINED_MODEL_NAMES
        directory = self.temporary_directory / "pretrained"
        root = benchmark_data.create_class_directories(directory / "images", image_count)
        overrides = [self.device_override, "dataset=folder", f"dataset.root={root}", f"transform.size={image_size}"]

        def format_throughput(description: str, *argv: object) -> TableRow:
            seconds = time_command(*argv, environment=self.cache_environment)
            return TableRow(description, f"{seconds:.3g} s, {image_count / seconds:.0f} images/s")

        argv = (*overrides, "method=probe", *benchmark_data.write_random_weights(probe_model, directory))
        yield format_throughput(f"The probe on {probe_model}, {image_count:,} JPEGs", *argv, f"out={directory}/cold")
        yield format_throughput("… with cached features", *argv, f"out={directory}/warm")
        (run,) = find_runs([directory / "cold"])
        yield format_throughput("… predict on those JPEGs", "predict", run, root, "--device", self.runtime.device)

        overrides += ["experiment=lift", *benchmark_data.write_random_weights(lift_model, directory)]
        overrides += ["trainer.epochs=200", "trainer.compile=false"]  # as in a run of the default length
        cases = {
            "candidate": (workloads.build_trainer_trial, overrides),
            "baseline": (workloads.build_trainer_trial, [*overrides, "model.adapter_width=0"]),
        }
        measurements = workloads.compare_workloads(cases, self.trial_count).values()
        candidate, baseline = (measurement.get_durations("train") for measurement in measurements)
        yield format_comparison(f"An epoch of LIFT on {lift_model}, against training all weights", candidate, baseline)

    def measure_cold_run(self) -> Iterator[TableRow]:
        """The baseline would take hours, so its duration is extrapolated from its measured epochs."""
        baseline_seconds = self._extrapolate_baseline(self._get_epoch_seconds("baseline", "train"))
        for seed, cache_state in enumerate(("cold", "warm")):
            argv = (*self.full_run_overrides, "loss=bsce", f"seed={seed}")
            run_seconds = time_command(*argv, environment=self.cache_environment)
            (run,) = (run for run in find_runs([self.runs_directory]) if _get_run_key(run) == ("bsce", "cmo", seed))
            result = run.read_result()
            kernels = result["environment"]["kernels"]
            description = (
                f"A {self.epoch_count}-epoch run of Balanced Softmax + CMO, {kernels} kernels, "
                f"{cache_state} cache, macro accuracy {result['test']['macro']:.2f} (baseline extrapolated)"
            )
            yield format_comparison(description, [run_seconds], [baseline_seconds])

    def measure_sweep(self) -> Iterator[TableRow]:
        cmo_seconds = self._extrapolate_baseline(self._get_epoch_seconds("baseline", "train"))
        unmixed_epoch_seconds = self._time_training(workloads.build_baseline_trial, "augmentation=none")
        baseline_seconds = 3 * cmo_seconds + 6 * self._extrapolate_baseline(unmixed_epoch_seconds)
        sweep_argv = ("augmentation=none,cutmix,cmo", "seed=0,1,2", "--jobs", min(get_default_worker_count(), 5))
        sweep_seconds = time_command("-m", *self.full_run_overrides, *sweep_argv, environment=self.cache_environment)
        description = "A concurrent 9-run sweep of CE, per run (baseline extrapolated)"
        yield format_comparison(description, [sweep_seconds / 9], [baseline_seconds / 9])
        # Compare means, because single seeds differ by about half a point.
        gaps = []
        for augmentation, expected in OFFICIAL_ACCURACIES.items():
            runs = [run for run in find_runs([self.runs_directory]) if _get_run_key(run)[:2] == ("ce", augmentation)]
            accuracies = [run.read_result()["test"]["macro"] for run in runs]
            mean, std = statistics.mean(accuracies), statistics.stdev(accuracies)
            yield TableRow(
                f"… macro accuracy with augmentation={augmentation}", f"{mean:.2f} ± {std:.2f}", f"{expected}"
            )
            gaps.append(abs(mean - expected))
        if not self.is_small and max(gaps) > MAX_ACCURACY_GAP:
            raise RuntimeError(
                f"A mean differs from the official one by {max(gaps):.2f}; the limit is {MAX_ACCURACY_GAP}."
            )

    def measure_commands(self) -> Iterator[TableRow]:
        output_directory = self.temporary_directory / "sweep"
        sweep_argv = ["-m", self.device_override, "dataset=digitslt", "trainer.epochs=1", "trainer.batch_size=512"]
        sweep_argv += ["trainer.compile=false", f"out={output_directory}"]
        sweep_argv += ["sampler.r=0.5,1,2", "dataset.imbalance_factor=20,10", "seed=range(0,5)"]
        time_command(*sweep_argv)
        copies_directory = benchmark_data.create_run_copies(
            next(find_runs([output_directory])), self.temporary_directory / "copies", method_count=200, seed_count=5
        )
        yield self._time_trials("--help", "--help")
        yield self._time_trials("An error for a misspelled key", "sampler.rr=1", expected_status=1)
        yield self._time_trials("report, 30 runs", "report", output_directory)
        yield self._time_trials("report, 1,000 runs", "report", copies_directory)
        yield self._time_trials("… with --format html", "report", copies_directory, "--format", "html")
        yield self._time_trials("A repeated sweep of 30 finished runs", *sweep_argv)

    def measure_scaling(self) -> Iterator[TableRow]:
        for image_count in (10_000, 100_000) if self.is_small else (437_513, 4_375_130):
            root = benchmark_data.create_image_dataset(
                self.temporary_directory / str(image_count), self.image_paths, image_count, 8142, file_count=10_000
            )
            start_time, composer = time.perf_counter(), ConfigComposer()
            config = composer({"dataset": "inat2018", "dataset.root": str(root)})
            dataset = read_dataset(config.dataset)
            make_job(config, dataset, composer)
            build.build_planner(config, dataset.train.labels).plan_epoch(workloads.MIXING_EPOCH)
            duration = format_median_range([time.perf_counter() - start_time])
            yield TableRow(f"Index {image_count:,} entries of 8,142 classes and plan an epoch", duration)

    def measure_inference(self) -> Iterator[TableRow]:
        output_directory = self.temporary_directory / "trained"
        time_command(*self.in_memory_overrides, "trainer.epochs=1", "trainer.compile=false", f"out={output_directory}")
        (run,) = find_runs([output_directory])
        cam_paths = self.image_paths[:24]
        cases: dict[str, list[object]] = {
            "evaluate": ["evaluate"],
            "… with both corrections on auto": ["evaluate", "--logit-adjust", "auto", "--tau-norm", "auto"],
            "export to .pt2": ["export", "--output", output_directory / "model.pt2"],
            "export to .onnx": ["export", "--output", output_directory / "model.onnx"],
            f"cam, {len(cam_paths)} photos": ["cam", "--output", output_directory / "cam.png", "--images", *cam_paths],
        }
        for description, (command, *options) in cases.items():
            yield self._time_trials(description, command, run.path, *options)
        for file_count in (100, 1000) if self.is_small else (1000, 10_000):
            directory = benchmark_data.create_image_dataset(
                self.temporary_directory / f"predict{file_count}", self.image_paths, 10, file_count=file_count
            )
            argv = ("predict", run.path, directory)
            cost = f"{time_command(*argv):.3g} s, {measure_peak_memory(*argv)}"
            yield TableRow(f"predict, {file_count:,} JPEGs, ResNet-32", cost)

    def _get_epoch_seconds(self, name: str, phase: str) -> float:
        if name not in self.epoch_measurements:
            list(self.measure_epoch())
        return statistics.median(self.epoch_measurements[name].get_durations(phase))

    def _extrapolate_baseline(self, epoch_seconds: float) -> float:
        """Return the seconds of a full run with a test pass every 10 epochs."""
        return self.epoch_count * (epoch_seconds + self._get_epoch_seconds("baseline", "test") / 10)

    def _time_training(self, workload: workloads.Workload, override: str) -> float:
        """Return the median seconds of a training epoch of `workload` on the in-memory dataset."""
        cases = {override: (workload, [*self.in_memory_overrides, override])}
        return statistics.median(workloads.compare_workloads(cases, self.trial_count)[override].get_durations("train"))

    def _time_trials(self, description: str, *argv: object, expected_status: int = 0) -> TableRow:
        durations = [time_command(*argv, expected_status=expected_status) for _ in range(self.trial_count)]
        return TableRow(description, format_median_range(durations))


SECTIONS = {
    "epoch": Benchmark.measure_epoch,
    "memory": Benchmark.measure_memory,
    "mixers": Benchmark.measure_mixers,
    "methods": Benchmark.measure_methods,
    "jpeg": Benchmark.measure_jpeg_pipeline,
    "commands": Benchmark.measure_commands,
    "scale": Benchmark.measure_scaling,
    "trained": Benchmark.measure_inference,
    "resnet50": Benchmark.measure_resnet50,
    "pretrained": Benchmark.measure_pretrained,
    "kernels": Benchmark.measure_kernels,
    "cold_run": Benchmark.measure_cold_run,
    "whole_runs": Benchmark.measure_sweep,
}


def _get_run_key(run: RunDirectory) -> tuple[str, str, int]:
    metadata = run.read_metadata()
    return metadata.recipe["loss"], metadata.recipe["augmentation"], metadata.seed


def _parse_new_directory(text: str) -> Path:
    if Path(text).exists():
        raise argparse.ArgumentTypeError(
            f"{text} already exists, and finished runs in it would be reused instead of timed"
        )
    return Path(text)


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the CIFAR-100 root; downloaded if missing")
    parser.add_argument("--photos", type=Path, help="a directory of JPEGs (default: two images from scikit-learn)")
    parser.add_argument("--runs", type=_parse_new_directory, help="a new output directory for the full-length runs")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--kernels", choices=["triton", "torch"], default="triton", help="for the full-length runs")
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="use small offline datasets, to test this script")
    return parser


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=SECTIONS, help=f"default: all; on a CPU, without {', '.join(GPU_ONLY_SECTIONS)}"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark = Benchmark(options, Path(temporary_directory))
        print(benchmark.describe_environment(), TABLE_HEADER, sep="\n\n", flush=True)
        default_sections = [name for name in SECTIONS if benchmark.is_cuda or name not in GPU_ONLY_SECTIONS]
        for section in options.only or default_sections:
            for row in SECTIONS[section](benchmark):
                print(format_row(row), flush=True)


if __name__ == "__main__":
    main()
