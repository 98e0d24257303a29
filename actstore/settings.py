"""The base of all classes of settings.

A setting is declared once, as a dataclass field that `setting` makes. Its keyword argument, its flag, its key in a
study and its entry in the reference all come from that field.
"""

import inspect
import re
from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, Self

from actstore.messages import ActstoreError, nearest_hint
from actstore.options import WrongTypeError
from actstore.spellings import respelt


class UnknownSettingError(ActstoreError, TypeError):
    """A keyword that names no setting. It is also a `TypeError`, as Python's own error for that would be."""


def setting(
    default: Any, meaning: str, metavar: str | None = None, *, repeatable: bool = False, flag: str | bool = True
) -> Any:
    """Declare a field of a `Settings` class. Its `default` is `MISSING` if the setting is required.

    `meaning` is its help text, and `metavar` stands for its value there. A `repeatable` flag may be given several
    times. `flag` is the flag's spelling if that is not the field's name, or False if there is no flag.
    """
    metadata = {"meaning": meaning, "metavar": metavar, "repeatable": repeatable, "flag": flag}
    return field(default=default, metadata=metadata)


class _EitherSpelling(type):
    """The metaclass of settings. It respells keywords, since `__new__` cannot change those that `__init__` gets."""

    def __call__(cls, **given: Any) -> Any:
        return super().__call__(**respelt(given, cls.names()))  # type: ignore[attr-defined]

    @property
    def __signature__(cls) -> inspect.Signature:
        """Show the fields in `help`, and not the `**given` of `__call__`."""
        _, *parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
        return inspect.Signature(parameters)


@dataclass(frozen=True, kw_only=True)
class Settings(metaclass=_EitherSpelling):
    """A frozen dataclass of settings, which refuses unknown keywords and values of the wrong shape."""

    def __new__(cls, **given: Any) -> Self:
        """Check the keywords before the dataclass's `__init__` does, so that an error can suggest the nearest name."""
        known = {declared.name: declared for declared in fields(cls)}
        for name, value in given.items():
            if name not in known:
                raise UnknownSettingError(f"Unknown setting {name!r}.{nearest_hint(name, known)}")
            _require_shape(known[name], value)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        """Check the values. A subclass overrides this, and calls it before its own checks."""

    @classmethod
    def names(cls) -> list[str]:
        """List the names of all settings, including the inherited ones."""
        return [declared.name for declared in fields(cls)]


def _require_shape(declared: Field, value: Any) -> None:
    """Refuse what would be read as something else: a dictionary as its keys, or the text `false` as true."""
    type_names = set(re.findall(r"\w+", str(declared.type))) - {"class", "None"}
    if isinstance(value, Mapping) and type_names.isdisjoint({"dict", "Mapping"}):
        raise WrongTypeError(f"{declared.name} has the wrong type: it takes no dictionary.")
    if type_names == {"float", "str"} and isinstance(value, list | tuple | set):
        raise WrongTypeError(f"{declared.name} has the wrong type: it takes one number, not {value!r}.")
    if type_names <= {"bool", "int", "float"} and isinstance(value, str | bytes | list | tuple | set):
        expected = "true or false" if type_names == {"bool"} else "one number"
        raise WrongTypeError(f"{declared.name} has the wrong type: it takes {expected}, not {value!r}.")


def declared_in_order(kind: type[Settings]) -> list[Field]:
    """List a class's fields in the order that help and docs show them: its own first, and then each ancestor's."""
    by_name = {declared.name: declared for declared in fields(kind)}
    names = [name for ancestor in kind.__mro__ for name in inspect.get_annotations(ancestor)]
    return [by_name[name] for name in dict.fromkeys(names) if name in by_name]


def declaring_class(kind: type[Settings], name: str) -> type:
    """Return the class that declares the setting `name`: `kind` itself, or the nearest ancestor that does."""
    return next(ancestor for ancestor in kind.__mro__ if name in inspect.get_annotations(ancestor))


def spell_default(declared: Field) -> str:
    """Spell a setting's default as it would be typed. The text is empty if that is missing, None or a boolean."""
    default = declared.default
    if default is MISSING or default is None or isinstance(default, bool):
        return ""
    return ",".join(default) if isinstance(default, tuple) else str(default)
