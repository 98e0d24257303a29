"""The `where` language: comparisons, `in`, `and`, `or` and `not`. Parsed with `ast`, never run as code."""

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any, TypeAlias, cast

import numpy as np
import pandas as pd

from actstore.corpus.tables import NUMBER, strays_among_numbers
from actstore.messages import ActstoreError, notify

MAX_CHARACTERS = 100_000
MAX_DEPTH = 32

Column: TypeAlias = np.ndarray | pd.Categorical
ValuesOf: TypeAlias = Callable[[str], pd.Index | None]
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_LISTS = (ast.List, ast.Tuple, ast.Set)
_EXAMPLE = "Example: upos in ('NOUN', 'VERB') and not start == 0"


class Where:
    """A parsed filter. `names` are the columns it reads."""

    def __init__(self, tree: ast.expr) -> None:
        self._tree = tree
        self.names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}

    def __str__(self) -> str:
        return _Checked(ast.unparse(self._tree))

    @property
    def conditions(self) -> list["Where"]:
        """Those that must all hold."""
        if isinstance(self._tree, ast.BoolOp) and isinstance(self._tree.op, ast.And):
            return [condition for operand in self._tree.values for condition in Where(operand).conditions]
        return [self]

    def evaluate(self, columns: Mapping[str, Column], values_elsewhere: ValuesOf = lambda _: None) -> np.ndarray:
        """Tell which rows pass, given equally long columns for all of `names`.

        Where the rows are only a part of a store, `values_elsewhere` gives all the values of a column of text. What
        the column is taken to hold, and so every error and notice, is then the same for each part.
        """
        return _evaluate(self._tree, _Operands(columns, values_elsewhere))


@dataclass(frozen=True)
class _Operands:
    columns: Mapping[str, Column]
    values_elsewhere: ValuesOf

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    def distinct(self, name: str) -> pd.Index:
        """Return every value that a column of text has. That may read the whole store's column."""
        everywhere = self.values_elsewhere(name)
        return cast(pd.Categorical, self.columns[name]).categories if everywhere is None else everywhere


def parse_where(*expressions: str | None) -> Where | None:
    """The filter that holds where all the given ones do, or None if none is given."""
    trees = list(
        {ast.unparse(tree): tree for tree in (_parse(text) for text in expressions if text and text.strip())}.values()
    )
    if not trees:
        return None
    return Where(trees[0] if len(trees) == 1 else ast.BoolOp(ast.And(), trees))


class _Checked(str):
    """The limits are on what users write, not on how actstore then spaces it or joins it to another filter."""


def _parse(expression: str) -> ast.expr:
    is_users = not isinstance(expression, _Checked)
    if is_users and len(expression) > MAX_CHARACTERS:
        raise ActstoreError(f"The where expression is over the limit of {MAX_CHARACTERS:,} characters.")
    try:
        tree = ast.parse(expression.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ActstoreError(f"Cannot parse where {expression[:200]!r}: {error}. {_EXAMPLE}") from error
    if is_users:
        _check_condition(tree, depth=0)
    return tree


def _check_condition(node: ast.expr, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ActstoreError(f"The where expression is over the limit of {MAX_DEPTH} levels of nesting.")
    match node:
        case ast.BoolOp(values=operands):
            for operand in operands:
                _check_condition(operand, depth + 1)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            _check_condition(operand, depth + 1)
        case ast.Compare(left=first, ops=relations, comparators=others):
            for relation, (left, right) in zip(relations, pairwise([first, *others]), strict=True):
                _check_comparison(left, relation, right)
        case ast.Name():
            pass
        case _:
            raise _not_allowed(node)


def _check_comparison(left: ast.expr, relation: ast.cmpop, right: ast.expr) -> None:
    if isinstance(relation, ast.In | ast.NotIn):
        if not (isinstance(left, ast.Name) and isinstance(right, _LISTS)):
            raise ActstoreError(f"In where, `in` takes a column on its left and a list on its right. {_EXAMPLE}")
        values = right.elts
    else:
        values = [side for side in (left, right) if not isinstance(side, ast.Name)]
        if type(relation) not in _COMPARISONS:
            raise _not_allowed(relation)
    for value in values:
        _literal(value)
    if not isinstance(left, ast.Name) and not isinstance(right, ast.Name):
        raise ActstoreError(f"In where, each comparison needs a column, written without quotes. {_EXAMPLE}")


def _literal(node: ast.expr) -> str | float:
    match node:
        case ast.Constant(value=str() | int() | float() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
    raise _not_allowed(node)


def _not_allowed(node: ast.AST) -> ActstoreError:
    return ActstoreError(
        "where allows only columns, quoted text, numbers, comparisons, `in`, `and`, `or` and `not`, "
        f"but this one has a Python `{type(node).__name__}` where none can stand. {_EXAMPLE}"
    )


def _evaluate(node: ast.expr, columns: _Operands) -> np.ndarray:
    match node:
        case ast.BoolOp(op=connective, values=operands):
            combine = operator.and_ if isinstance(connective, ast.And) else operator.or_
            return reduce(combine, (_evaluate(operand, columns) for operand in operands))
        case ast.UnaryOp(operand=operand):
            return ~_evaluate(operand, columns)
        case ast.Compare(left=first, ops=relations, comparators=others):
            pairs = zip(relations, pairwise([first, *others]), strict=True)
            return reduce(operator.and_, (_compare(left, how, right, columns) for how, (left, right) in pairs))
        case ast.Name(id=name) if columns[name].dtype == bool:
            return np.asarray(columns[name])
    raise ActstoreError(f"In where, {ast.unparse(node)} is not true or false by itself: compare it with a value.")


def _compare(left: ast.expr, relation: ast.cmpop, right: ast.expr, columns: _Operands) -> np.ndarray:
    is_ordering = isinstance(relation, ast.Lt | ast.LtE | ast.Gt | ast.GtE)
    if isinstance(left, ast.Name) and isinstance(right, ast.Name):
        one, other_column = columns[left.id], columns[right.id]
        if is_ordering or _holds_text(one) != _holds_text(other_column):
            one = _numbers_if_mostly(left.id, columns)
            other_column = _numbers_if_mostly(right.id, columns)
        if _holds_text(one) != _holds_text(other_column):
            raise ActstoreError(f"In where, {left.id} and {right.id} cannot be compared: only one of them is text.")
        return _COMPARISONS[type(relation)](np.asarray(one), np.asarray(other_column))
    name, other = (left.id, right) if isinstance(left, ast.Name) else (ast.unparse(right), left)
    literals = [_literal(value) for value in (other.elts if isinstance(other, _LISTS) else [other])]
    column = columns[name]
    if (is_ordering and _has_values(name, columns)) or not any(isinstance(literal, str) for literal in literals):
        column = _numbers_if_mostly(name, columns)
    for literal in literals:
        if isinstance(literal, str) != _holds_text(column):
            kind = "text" if is_ordering else "text, so put the value in quotes"
            kind = kind if _holds_text(column) else "numbers, so leave out the quotes"
            raise ActstoreError(f"In where, {name} cannot be compared with {literal!r}: it holds {kind}.")
    # Text is compared once per distinct value.
    values = np.asarray(column.categories, object) if isinstance(column, pd.Categorical) else column
    if _holds_text(column) and isinstance(relation, ast.Eq | ast.NotEq | ast.In | ast.NotIn):
        _mention_absent(name, set(literals) - set(values) - {""}, columns)
    if isinstance(relation, ast.In | ast.NotIn):
        passes = pd.Series(values).isin(literals).to_numpy() ^ isinstance(relation, ast.NotIn)
    else:
        operands = (values, literals[0]) if other is right else (literals[0], values)
        passes = _COMPARISONS[type(relation)](*operands)
    return passes[column.codes] if isinstance(column, pd.Categorical) else passes


def _numbers_if_mostly(name: str, columns: _Operands) -> Column:
    """A few cells such as `NA` make a column text, and as text 10 is less than 2."""
    column = columns[name]
    if not isinstance(column, pd.Categorical):
        return column
    distinct = columns.distinct(name).tolist()
    strays = strays_among_numbers(distinct)
    if strays:
        notify(f"In where, {name} is compared as numbers, and {' and '.join(map(repr, strays[:3]))} as having none.")
    elif not all(NUMBER.fullmatch(value) for value in distinct if value):  # a copy may have left the strays behind
        return column
    numbers = [float(value) if NUMBER.fullmatch(value) else np.nan for value in column.categories.tolist()]
    return np.array(numbers)[column.codes]


def _has_values(name: str, columns: _Operands) -> bool:
    return not _holds_text(columns[name]) or any(columns.distinct(name))


def _holds_text(column: Column) -> bool:
    return isinstance(column, pd.Categorical)


def _mention_absent(name: str, absent_here: set[Any], columns: _Operands) -> None:
    absent = [value for value in absent_here if value not in columns.distinct(name)]
    if absent:
        notify(f"In where, {name} is never {' or '.join(map(repr, sorted(absent)[:5]))}. Check spelling and case.")
