"""Validate plain values against the type annotations of config dataclasses and component constructors."""

import dataclasses
import inspect
import math
import re
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from cmo_bench.errors import UserError, format_suggestion


@dataclasses.dataclass(frozen=True)
class RangeConstraint:
    """A constraint on an `Annotated` number."""

    description: str
    predicate: Callable[[float], bool]


Positive = Annotated[float, RangeConstraint("above 0", lambda value: value > 0)]
NonNegative = Annotated[float, RangeConstraint("at least 0", lambda value: value >= 0)]
Fraction = Annotated[float, RangeConstraint("a fraction from 0 to 1", lambda value: 0 <= value <= 1)]
BelowOne = Annotated[float, RangeConstraint("at least 0 and below 1", lambda value: 0 <= value < 1)]
PositiveInt = Annotated[int, RangeConstraint("at least 1", lambda value: value >= 1)]
NonNegativeInt = Annotated[int, RangeConstraint("at least 0", lambda value: value >= 0)]
Seed = Annotated[int, RangeConstraint("from 0 to 2^32 - 1", lambda value: 0 <= value < 2**32)]

_TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}


def validate_value(value: Any, annotation: Any, key: str) -> Any:
    """Return `value` as the annotated type, or raise a `UserError` that names `key`. Unknown types accept any value."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if type(value) is int and abs(value) >= 2**63:
        raise UserError(f"{key} exceeds the limit of a 64-bit integer, 2^63 - 1.")
    if origin is Annotated:
        value = validate_value(value, arguments[0], key)
        for constraint in arguments[1:]:
            if isinstance(constraint, RangeConstraint) and not constraint.predicate(value):
                raise UserError(f"{key} must be {constraint.description}, not {value:g}.")
    elif origin in (Union, types.UnionType):
        return _validate_union(value, arguments, key)
    elif origin is Literal:
        if value not in arguments:
            raise UserError(f"{key} cannot be {value!r}. {format_suggestion(str(value), arguments)}")
    elif origin in (list, tuple, Sequence) and arguments:
        if not isinstance(value, list | tuple):
            raise UserError(f"{key} must be a list in brackets, such as [a,b], not {value!r}.")
        item_types = arguments if origin is tuple and ... not in arguments else arguments[:1] * len(value)
        if len(item_types) != len(value):
            raise UserError(f"{key} must have {len(item_types)} values, not {value!r}.")
        items = [validate_value(item, item_type, key) for item, item_type in zip(value, item_types, strict=True)]
        return tuple(items) if origin is tuple else items
    elif origin in (dict, Mapping) and arguments:
        if not isinstance(value, Mapping):
            raise UserError(f"{key} must hold keys and values, not {value!r}.")
        return {name: validate_value(item, arguments[1], f"{key}.{name}") for name, item in value.items()}
    elif annotation is Path and isinstance(value, str):
        return Path(value).expanduser()
    elif isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return annotation(**validate_arguments(annotation, value, key))
    elif annotation in _TYPE_DESCRIPTIONS:
        if annotation is float and type(value) is int:
            return float(value)
        if type(value) is not annotation or (annotation is float and not math.isfinite(value)):
            raise UserError(f"{key} must be {_TYPE_DESCRIPTIONS[annotation]}, not {value!r}.")
    return value


def _validate_union(value: Any, options: tuple[Any, ...], key: str) -> Any:
    if value is None and type(None) in options:
        return None
    errors = []
    for option in options:
        if option is not type(None):
            try:
                return validate_value(value, option, key)
            except UserError as error:
                errors.append(error)
    literals = [str(item) for option in options if get_origin(option) is Literal for item in get_args(option)]
    raise UserError(f"{errors[0]} It can also be {' or '.join(literals)}.") if literals else errors[0]


def validate_arguments(
    target: Callable[..., Any], values: Any, section: str, provided: Collection[str] = ()
) -> dict[str, Any]:
    """Return `values` as keyword arguments for `target`, with none unknown, missing or of the wrong type.

    Errors name keys as `section.name`. The caller passes the parameters in `provided` itself.
    """
    if not isinstance(values, Mapping):
        raise UserError(f"{section or 'The config'} must hold keys and values, not {values!r}.")
    prefix = f"{section}." if section else ""
    try:
        signature = inspect.signature(target, eval_str=True)
    except NameError:  # an annotation that is imported only under TYPE_CHECKING
        signature = inspect.signature(target)
    parameters = {
        name: parameter
        for name, parameter in signature.parameters.items()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    for name in values:
        if name not in parameters and not has_var_keyword:
            valid_keys = [prefix + key for key in parameters if key not in provided and not key.startswith("_")]
            hint = format_suggestion(f"{prefix}{name}", valid_keys) if valid_keys else "Its class has no arguments."
            raise UserError(f"Unknown setting {prefix}{name}. {hint}")
    for name, parameter in parameters.items():
        if name not in values and name not in provided and parameter.default is parameter.empty:
            raise UserError(f"{prefix}{name} needs a value.")
    return {
        name: validate_value(value, parameters[name].annotation, prefix + name) if name in parameters else value
        for name, value in values.items()
    }


def check_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise UserError(f"The device must be auto, cpu, cuda, cuda:N or mps, not {name!r}.")
