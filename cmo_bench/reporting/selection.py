"""Filter run groups for `--where`, and merge them for `--pool`."""

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from cmo_bench.errors import UserError, format_suggestion, format_truncated_list
from cmo_bench.reporting.columns import format_value, get_row_settings, get_setting, matches_value
from cmo_bench.reporting.run_groups import RunGroup


class UnknownSettingError(UserError):
    """No run has the setting that an option names."""


def validate_setting_key(groups: Sequence[RunGroup], key: str, option: str) -> None:
    if all(get_setting(group, key) is None for group in groups):
        keys = dict.fromkeys(name for group in groups for name in get_row_settings(group))
        suggestions = [name for name in keys if name.endswith(f".{key}")]
        hint = f"Did you mean {' or '.join(suggestions)}?" if suggestions else format_suggestion(key, keys)
        hint = "Every row averages over its seeds." if key == "seed" else hint
        raise UnknownSettingError(f"{option} {key}: no run has this setting. {hint}")


def filter_groups(groups: Sequence[RunGroup], conditions: Sequence[tuple[str, str]]) -> list[RunGroup]:
    """Keep the runs that meet every (key, text) of `conditions`. The text is a value or a comma-separated list."""

    def is_requested(value: Any, text: str) -> bool:
        return any(matches_value(value, item.strip()) for item in (text, *text.split(",")))

    for key, text in conditions:
        if key == "seed":
            settings: list[Any] = sorted({seed for group in groups for seed in group.seeds})
            seeds = {seed for seed in settings if is_requested(seed, text)}
            matching_groups = [group.select_seeds(seeds) for group in groups if group.seeds & seeds]
        else:
            validate_setting_key(groups, key, "--where")
            settings = [get_setting(group, key) for group in groups]
            matching_groups = list(itertools.compress(groups, (is_requested(value, text) for value in settings)))
        items = [text] if any(matches_value(value, text) for value in settings) else text.split(",")
        for item in items:  # a misspelled one would silently drop rows
            if not any(is_requested(value, item) for value in settings):
                choices = list(dict.fromkeys(format_value(value) for value in settings if value is not None))
                hint = " For another key, repeat --where." if "=" in item else ""
                raise UserError(
                    f"No run matches --where {key}={item}. The runs have {format_truncated_list(choices, 15)}.{hint}"
                )
        groups = matching_groups
    return list(groups)


def pool_groups(groups: Sequence[RunGroup], key: str) -> list[RunGroup]:
    """Merge the groups that differ only in the setting `key`, and in the data if it is a dataset setting."""
    validate_setting_key(groups, key, "--pool")
    pools: dict[str, dict[str, RunGroup]] = {}
    for group in groups:
        members = pools.setdefault(_get_pool_key(group, key), {})
        value = format_value(get_setting(group, key))
        if members.setdefault(value, group) is not group:
            raise UserError(
                f"--pool {key} is ambiguous: {members[value].directory_name} and {group.directory_name} both have "
                f"{key}={value}, with other data or source runs. Select one with PATH or --where."
            )

    # Pools that share a fingerprint get the same one, so that they are compared with each other.
    related_fingerprints: dict[str, frozenset[str]] = {}
    for members in pools.values():
        fingerprints = frozenset(member.metadata.data for member in members.values())
        fingerprints = fingerprints.union(*(related_fingerprints.get(item, ()) for item in fingerprints))
        related_fingerprints |= dict.fromkeys(fingerprints, fingerprints)
    return [_merge_groups(members, key, related_fingerprints) for members in pools.values()]


def _get_pool_key(group: RunGroup, key: str) -> str:
    recipe = {name: value for name, value in group.metadata.recipe.items() if name != key}
    if group.source and key != "source":  # whose hash depends on `key`
        recipe["source"] = _get_pool_key(group.source, key)
    data = None if key.startswith("dataset.") else group.metadata.data
    return json.dumps([recipe, data, group.source_digest], sort_keys=True)


def _merge_groups(members: dict[str, RunGroup], key: str, fingerprints: Mapping[str, frozenset[str]]) -> RunGroup:
    members = dict(sorted(members.items(), key=lambda item: (len(item[0]), item[0])))  # 2 precedes 10
    groups = list(members.values())
    metadata = groups[0].metadata
    if len({tuple(result["class_names"]) for group in groups for result in group.results}) > 1:
        raise UserError(f"--pool {key} would average {metadata.method} over datasets with different classes.")
    digests = {group.metadata.source_digest or "" for group in groups if group.metadata.version == metadata.version}
    digests.discard("")
    departures = dict.fromkeys(name for group in groups for name in group.metadata.departures if name != key)
    return dataclasses.replace(
        groups[0],
        metadata=dataclasses.replace(
            metadata,
            recipe={name: value for name, value in metadata.recipe.items() if name != key},
            data=min(fingerprints[metadata.data]),
            departures=list(departures),
        ),
        pooled_digests=set().union(*(group.pooled_digests for group in groups), digests if len(digests) > 1 else ()),
        diverged_runs=[run for group in groups for run in group.diverged_runs],
        finished_runs=[run for group in groups for run in group.finished_runs],
        incomplete_runs=[run for group in groups for run in group.incomplete_runs],
        pooled_key=key,
        members=members,
    )
