"""Loads the Jinja templates of the HTML pages, from `templates/`. Whatever is put into one is escaped."""

from functools import cache

import jinja2


@cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("actstore.report")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True).get_template(name)
