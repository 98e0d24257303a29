"""Everything that a program can be written against, as plain data."""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import typer

PACKAGES = ["", ".corpus", ".extract", ".query", ".store", ".probes", ".results", ".report", ".workflows", ".service"]
PACKAGES += [".causal"]
_NOT_MADE_BY_USERS = ("Store", "Results", "Errors", "Batches")
_MADE_BY_USERS = ("Ablate", "Add", "Clamp", "Erase", "Remove", "Together", "Monitor")


def names():
    """Each public function's, class's and method's parameters, with their kinds and defaults."""
    found = {}
    for package in (import_module(f"actstore{name}") for name in PACKAGES):
        for name in package.__all__:
            member, path = getattr(package, name), f"{package.__name__}.{name}"
            is_called = inspect.isfunction(member) or dataclasses.is_dataclass(member) or name in _MADE_BY_USERS
            found[path] = _parameters(member) if is_called and name not in _NOT_MADE_BY_USERS else []
            for attribute in dir(member) if inspect.isclass(member) and not issubclass(member, Exception) else ():
                if not attribute.startswith("_"):
                    value = getattr(member, attribute)
                    found[f"{path}.{attribute}"] = _parameters(value) if callable(value) else []
    return found


def flags(app):
    """Each command's arguments and flags, with what they take."""

    def described(parameter):
        takes = "switch" if getattr(parameter, "is_flag", False) else "values" if parameter.multiple else "value"
        spellings = parameter.opts + parameter.secondary_opts
        name = "/".join(spellings) if parameter.param_type_name == "option" else f"<{parameter.name}>"
        return f"{name} {takes}" + (" required" if parameter.required else "")

    commands = typer.main.get_command(app).commands
    return {name: sorted(map(described, command.params)) for name, command in commands.items()}


def routes(store):
    from actstore.service.app import create_app

    paths = create_app(store).openapi()["paths"]
    return {
        f"{method.upper()} {path}": sorted(
            parameter["name"] + (" required" if parameter["required"] else "")
            for parameter in route.get("parameters", [])
        )
        for path, methods in paths.items()
        for method, route in methods.items()
    }


def _parameters(function):
    def described(parameter):
        default = parameter.default.name if isinstance(parameter.default, Path) else parameter.default
        return f"{parameter.name} {parameter.kind.name.lower()}" + (
            "" if default is parameter.empty else f" = {default!r}"
        )

    return [described(parameter) for parameter in inspect.signature(function).parameters.values()]
