"""A setting is declared once, as a field. That gives its keyword, its flag, its key in a study and its reference."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, Self

from actstore.messages import ActstoreError, nearest_hint
from actstore.options import WrongTypeError


class UnknownSettingError(ActstoreError, TypeError):
    """Also a TypeError, as for any unexpected keyword."""


def setting(
    default: Any, meaning: str, metavar: str | None = None, *, repeatable: bool = False, flag: str | bool = True
) -> Any:
    """`metavar` stands for the value in help. `flag` is a spelling other than the name's, or False for no flag."""
    about = {"meaning": meaning, "metavar": metavar, "repeatable": repeatable, "flag": flag}
    return field(default=default, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Settings:
    def __new__(cls, **given: Any) -> Self:
        known = {declared.name: declared for declared in fields(cls)}
        for name, value in given.items():
            if name not in known:
                raise UnknownSettingError(f"Unknown setting {name!r}.{nearest_hint(name, known)}")
            _require_shape(known[name], value)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        """A subclass checks its values here, after calling this."""

    @classmethod
    def names(cls) -> list[str]:
        return [declared.name for declared in fields(cls)]


def _require_shape(declared: Field, value: Any) -> None:
    """Refuse what would be read as something else: a dictionary as its keys, or the text `false` as true."""
    kinds = set(re.findall(r"\w+", str(declared.type))) - {"class", "None"}
    if isinstance(value, Mapping) and kinds.isdisjoint({"dict", "Mapping"}):
        raise WrongTypeError(f"{declared.name} has the wrong type: it takes no dictionary.")
    if kinds <= {"bool", "int", "float"} and isinstance(value, str | bytes | list | tuple | set):
        expected = "true or false" if kinds == {"bool"} else "one number"
        raise WrongTypeError(f"{declared.name} has the wrong type: it takes {expected}, not {value!r}.")


def declared_in_order(kind: type[Settings]) -> list[Field]:
    """For people: the most particular class's settings first."""
    by_name = {declared.name: declared for declared in fields(kind)}
    names = [name for ancestor in kind.__mro__ for name in inspect.get_annotations(ancestor)]
    return [by_name[name] for name in dict.fromkeys(names) if name in by_name]


def spell_default(declared: Field) -> str:
    """As it would be typed. Empty where there is none, or none that says anything."""
    default = declared.default
    if default is MISSING or default is None or isinstance(default, bool):
        return ""
    return ",".join(default) if isinstance(default, tuple) else str(default)
