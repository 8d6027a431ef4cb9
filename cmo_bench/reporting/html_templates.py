"""Render the HTML templates, with users' text escaped."""

from typing import Any

import jinja2

from cmo_bench.metrics import format_percent
from cmo_bench.reporting.escaping import escape_undecodable


def render_template(name: str, **variables: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cmo_bench.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": format_percent, "thousands": "{:,}".format}
    return escape_undecodable(environment.get_template(name).render(**variables))
