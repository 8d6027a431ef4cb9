"""Record which package version and source code train a run. Neither is part of the run hash."""

import dataclasses
from pathlib import Path

from cmo_bench import __version__
from cmo_bench.config.schema import Config
from cmo_bench.config.source_code import (
    PACKAGE_DIGEST,
    SourceFiles,
    compute_digest,
    read_custom_modules,
    read_custom_yaml,
)
from cmo_bench.runs import RunDirectory, RunMetadata


def record_provenance(
    metadata: RunMetadata, config: Config, config_directory: Path | None
) -> tuple[RunMetadata, SourceFiles]:
    """Return `metadata` with the version and source digests, and the custom files to copy into code/."""
    modules = read_custom_modules(config)
    metadata = dataclasses.replace(
        metadata,
        version=__version__,
        source_digest=compute_digest({"cmo_bench": PACKAGE_DIGEST.encode(), **modules}),
        module_digests={path: compute_digest({path: content}) for path, content in modules.items()},
    )
    return metadata, modules | read_custom_yaml(config, config_directory)


def find_conflicting_digest(run: RunDirectory, metadata: RunMetadata) -> str | None:
    """Return the source digest of `run` if it has weights from other source code of the same package version."""
    if not run.metadata_file.is_file() or not (run.is_finished or run.checkpoint_file.is_file()):
        return None
    stored = run.read_metadata()
    is_conflict = stored.version == metadata.version and stored.source_digest != metadata.source_digest
    return stored.source_digest if is_conflict else None
