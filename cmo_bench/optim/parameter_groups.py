"""Parameter groups, selected by name."""

import fnmatch
from collections.abc import Sequence
from typing import Any, Protocol

from torch import nn

from cmo_bench.errors import UserError, format_truncated_list


class ParameterGroupSpec(Protocol):
    @property
    def pattern(self) -> str: ...
    @property
    def lr_scale(self) -> float: ...
    @property
    def weight_decay(self) -> float | None: ...


def build_parameter_groups(module: nn.Module, specs: Sequence[ParameterGroupSpec], lr: float) -> list[dict[str, Any]]:
    """Assign each trainable parameter to the first spec whose pattern matches its name, or else to a last group.

    The parameters of a spec with `lr_scale` 0 are frozen instead, so that they get no gradient.
    """
    remaining = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    groups = []
    for spec in specs:
        names = [name for name in remaining if fnmatch.fnmatchcase(name, spec.pattern)]
        if not names and not any(fnmatch.fnmatchcase(name, spec.pattern) for name, _ in module.named_parameters()):
            prefixes = list(dict.fromkeys(".".join(name.split(".")[:2]) for name, _ in module.named_parameters()))
            raise UserError(
                f"optimizer.parameter_groups has the pattern {spec.pattern!r}, which matches no parameter. "
                f"Their names start with {format_truncated_list(prefixes, 6)}."
            )
        options = {} if spec.weight_decay is None else {"weight_decay": spec.weight_decay}
        parameters = [remaining.pop(name) for name in names]
        if spec.lr_scale:
            groups.append({"params": parameters, "lr": lr * spec.lr_scale, **options})
        else:
            for parameter in parameters:
                parameter.requires_grad_(False)
    groups.append({"params": list(remaining.values()), "lr": lr})
    if not any(group["params"] for group in groups):
        raise UserError("optimizer.parameter_groups has lr_scale=0 for every trainable parameter. Raise one lr_scale.")
    return [group for group in groups if group["params"]]
