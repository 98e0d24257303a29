"""Parses and evaluates `where` filters, which have comparisons, `in`, `and`, `or` and `not`.

A filter is parsed with Python's `ast`, and is never run as code. A column of text is a `pd.Categorical`, and any other
column is a NumPy array.
"""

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
from actstore.options import WrongTypeError

MAX_CHARACTERS = 100_000
MAX_DEPTH = 32
# Two further operands of `Where.evaluate`. No column can have these names, since they are not identifiers.
FROM_END = "position from the end"  # -1 for a text's last token
CHARACTERS = "characters of the text"  # since the column `text` is a text's number

Column: TypeAlias = np.ndarray | pd.Categorical
ValuesInStore: TypeAlias = Callable[[str], pd.Index | None]
_Comparison: TypeAlias = tuple[ast.expr, ast.cmpop, ast.expr]  # left, relation, right
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_LISTS = (ast.List, ast.Tuple, ast.Set)
_WORDS_FOR_OPERATORS = {ast.BitAnd: ("&", "and"), ast.BitOr: ("|", "or"), ast.Invert: ("~", "not")}
_EXAMPLE = "Example: upos in ('NOUN', 'VERB') and not start == 0"


class Where:
    """A parsed filter. `names` are the columns that it reads."""

    def __init__(self, tree: ast.expr) -> None:
        self._tree = tree
        self.names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}

    def __str__(self) -> str:
        return _CheckedExpression(ast.unparse(self._tree))

    @property
    def conditions(self) -> list["Where"]:
        """Split the filter at its outer `and`s, into conditions that must all hold."""
        if not (isinstance(self._tree, ast.BoolOp) and isinstance(self._tree.op, ast.And)):
            return [self]
        conditions = []
        for operand in self._tree.values:
            conditions.extend(Where(operand).conditions)
        return conditions

    @property
    def counts_from_end(self) -> bool:
        """Tell whether the filter has a negative `position`, and so needs the operand `FROM_END`."""
        return any(_counts_from_end(*comparison) for comparison in self._comparisons())

    @property
    def searches_text(self) -> bool:
        """Tell whether the filter looks for a substring in `text`, and so needs the operand `CHARACTERS`."""
        tests = [comparison for comparison in self._comparisons() if _is_substring_test(*comparison)]
        return any(ast.unparse(column).lower() == "text" for _, _, column in tests)

    def _comparisons(self) -> list[_Comparison]:
        chains = [node for node in ast.walk(self._tree) if isinstance(node, ast.Compare)]
        return [comparison for chain in chains for comparison in _split_chain(chain)]

    def evaluate(self, columns: Mapping[str, Column], values_in_store: ValuesInStore = lambda _: None) -> np.ndarray:
        """Return a mask of the rows that pass, given equally long columns for all of `names`.

        If the rows are only a part of a store, `values_in_store` gives the values that a column of text has in all of
        it. Whether the column counts as numbers, and so every error and notice, is then the same for each part.
        """
        return _evaluate(self._tree, _Operands(columns, values_in_store))


@dataclass(frozen=True)
class _Operands:
    """The arguments of `Where.evaluate`, passed down the tree together."""

    columns: Mapping[str, Column]
    values_in_store: ValuesInStore

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    def distinct(self, name: str) -> pd.Index:
        """Return every value that a column of text has. That may read the whole store's column."""
        in_store = self.values_in_store(name)
        if in_store is not None:
            return in_store
        return cast(pd.Categorical, self.columns[name]).categories


def parse_where(*expressions: str | None) -> Where | None:
    """Parse the expressions and join them with `and`, skipping empty and repeated ones. Return None if none is left."""
    trees_by_spelling = {}
    for expression in expressions:
        if not isinstance(expression, str | None):
            raise WrongTypeError("A filter is one string. Join several with `and`.")
        if expression and expression.strip():
            tree = _parse(expression)
            trees_by_spelling[ast.unparse(tree)] = tree
    trees = list(trees_by_spelling.values())
    if not trees:
        return None
    return Where(trees[0] if len(trees) == 1 else ast.BoolOp(ast.And(), trees))


class _CheckedExpression(str):
    """The text of a filter that has already been checked, and is not checked when it is parsed again.

    The limits apply to what users write. Respacing a filter or joining it to another must not push it over them.
    """


def _parse(expression: str) -> ast.expr:
    """Parse one expression. If a user wrote it, check its length and its syntax."""
    needs_check = not isinstance(expression, _CheckedExpression)
    if needs_check and len(expression) > MAX_CHARACTERS:
        raise ActstoreError(f"The where expression is over the limit of {MAX_CHARACTERS:,} characters.")
    try:
        tree = ast.parse(expression.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ActstoreError(f"Cannot parse where {expression[:200]!r}: {error}. {_EXAMPLE}") from error
    if needs_check:
        _refuse_bitwise_operators(tree)
        _check_condition(tree, depth=0)
    return tree


def _refuse_bitwise_operators(tree: ast.expr) -> None:
    """Say which word to write for an operator of pandas. It is not taken as that word, since it binds more tightly."""
    for node in ast.walk(tree):
        if type(node) in _WORDS_FOR_OPERATORS:
            operator_, word = _WORDS_FOR_OPERATORS[type(node)]
            raise ActstoreError(f"In where, write `{word}` in place of `{operator_}`. {_EXAMPLE}")


def _check_condition(node: ast.expr, depth: int) -> None:
    """Raise an error if a condition is nested too deeply, or uses Python syntax that filters do not have."""
    if depth > MAX_DEPTH:
        raise ActstoreError(f"The where expression is over the limit of {MAX_DEPTH} levels of nesting.")
    match node:
        case ast.BoolOp(values=operands):
            for operand in operands:
                _check_condition(operand, depth + 1)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            _check_condition(operand, depth + 1)
        case ast.Compare():
            for left, relation, right in _split_chain(node):
                _check_comparison(left, relation, right)
        case ast.Name():
            pass
        case _:
            raise _not_allowed(node)


def _split_chain(node: ast.Compare) -> list[_Comparison]:
    """Split a chain such as `1 < start <= 5` into single comparisons, each as `(left, relation, right)`."""
    sides = pairwise([node.left, *node.comparators])
    return [(left, relation, right) for relation, (left, right) in zip(node.ops, sides, strict=True)]


def _check_comparison(left: ast.expr, relation: ast.cmpop, right: ast.expr) -> None:
    """Raise an error unless this compares a column with a literal or a column, or is one of the two kinds of `in`."""
    if _is_substring_test(left, relation, right):
        return
    if isinstance(relation, ast.In | ast.NotIn):
        if not (isinstance(left, ast.Name) and isinstance(right, _LISTS)):
            raise ActstoreError(
                "In where, `in` takes a column on its left and a list on its right, or tests for a substring, "
                f"as in 'ing' in form. {_EXAMPLE}"
            )
        values = right.elts
    else:
        values = [side for side in (left, right) if not isinstance(side, ast.Name)]
        if type(relation) not in _COMPARISONS:
            raise _not_allowed(relation)
    for value in values:
        _literal(value)
    if not isinstance(left, ast.Name) and not isinstance(right, ast.Name):
        raise ActstoreError(f"In where, each comparison needs a column, written without quotes. {_EXAMPLE}")


def _is_substring_test(left: ast.expr, relation: ast.cmpop, right: ast.expr) -> bool:
    """Tell whether a comparison looks for quoted text in a column, as `'ing' in form` does."""
    is_quoted = isinstance(left, ast.Constant) and isinstance(left.value, str)
    return is_quoted and isinstance(relation, ast.In | ast.NotIn) and isinstance(right, ast.Name)


def _counts_from_end(left: ast.expr, relation: ast.cmpop, right: ast.expr) -> bool:
    """Tell whether a comparison is of `position` with a negative number, or with a list that has one."""
    column, other = (left, right) if isinstance(left, ast.Name) else (right, left)
    if ast.unparse(column).lower() != "position":
        return False
    # No token lies after the last, so whoever writes this means the tokens from 0 on.
    if ast.unparse(other) == "-1" and isinstance(relation, ast.Gt if column is left else ast.Lt):
        return False
    values = other.elts if isinstance(other, _LISTS) else [other]
    return any(isinstance(value, ast.UnaryOp) and _literal(value) for value in values)


def _literal(node: ast.expr) -> str | float:
    """Return the text or the number that a node spells, or raise an error if it is anything else."""
    match node:
        case ast.Constant(value=str() | int() | float() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
    raise _not_allowed(node)


def _not_allowed(node: ast.AST) -> ActstoreError:
    return ActstoreError(
        "where allows only columns, quoted text, numbers, comparisons, `in`, `and`, `or` and `not`, "
        f"but this one has a Python `{type(node).__name__}` where none can stand. {_EXAMPLE} and 'ing' in form"
    )


def _evaluate(node: ast.expr, columns: _Operands) -> np.ndarray:
    """Return a mask of the rows for which a checked condition holds."""
    match node:
        case ast.BoolOp(op=connective, values=operands):
            combine = operator.and_ if isinstance(connective, ast.And) else operator.or_
            return reduce(combine, (_evaluate(operand, columns) for operand in operands))
        case ast.UnaryOp(operand=operand):
            return ~_evaluate(operand, columns)
        case ast.Compare():
            masks = (_compare(left, relation, right, columns) for left, relation, right in _split_chain(node))
            return reduce(operator.and_, masks)
        case ast.Name(id=name) if columns[name].dtype == bool:
            return np.asarray(columns[name])
    raise ActstoreError(f"In where, {ast.unparse(node)} is not true or false by itself: compare it with a value.")


def _compare(left: ast.expr, relation: ast.cmpop, right: ast.expr, columns: _Operands) -> np.ndarray:
    """Return a mask of the rows for which one comparison holds. At least one of its sides is a column."""
    if _is_substring_test(left, relation, right):
        contains = _contains(ast.unparse(right), str(_literal(left)), columns)
        return contains if isinstance(relation, ast.In) else ~contains
    if FROM_END in columns.columns and _counts_from_end(left, relation, right):
        return _compare_from_end(left, relation, right, columns)
    if not isinstance(left, ast.Name):
        return _compare_with_literals(ast.unparse(right), relation, left, columns, column_is_left=False)
    if not isinstance(right, ast.Name):
        return _compare_with_literals(left.id, relation, right, columns, column_is_left=True)
    return _compare_columns(left.id, relation, right.id, columns)


def _contains(name: str, substring: str, columns: _Operands) -> np.ndarray:
    """Return a mask of the rows whose value in a column of text has this substring."""
    column = columns[CHARACTERS if name.lower() == "text" else name]
    if not isinstance(column, pd.Categorical):
        raise ActstoreError(f"In where, {substring!r} cannot be looked for in {name}: it holds numbers.")
    has_substring = np.asarray(column.categories.astype("str").str.contains(substring, regex=False), bool)
    return has_substring[column.codes]


def _compare_from_end(left: ast.expr, relation: ast.cmpop, right: ast.expr, columns: _Operands) -> np.ndarray:
    """Compare `position` with a negative number, or with a list that may count from both ends."""
    name = ast.unparse(left if isinstance(left, ast.Name) else right)
    positions = np.asarray(columns[FROM_END])

    def compare_as(values: Column) -> np.ndarray:
        return _compare(left, relation, right, _Operands({name: values}, columns.values_in_store))

    if not isinstance(relation, ast.In | ast.NotIn):
        return compare_as(positions)
    # The tokens after a text's end count from 0 again, and must not match the list's positions from the start.
    from_end = compare_as(np.where(positions < 0, positions, np.nan))
    from_start = compare_as(columns[name])
    return from_start | from_end if isinstance(relation, ast.In) else from_start & from_end


def _compare_columns(left_name: str, relation: ast.cmpop, right_name: str, columns: _Operands) -> np.ndarray:
    """Compare two columns row by row. Text is read as numbers, if it can be, to order it or to match numbers."""
    left = columns[left_name]
    right = columns[right_name]
    if isinstance(relation, _ORDERINGS) or _is_text(left) != _is_text(right):
        left = _as_numbers_if_possible(left_name, columns)
        right = _as_numbers_if_possible(right_name, columns)
    if _is_text(left) != _is_text(right):
        raise ActstoreError(f"In where, {left_name} and {right_name} cannot be compared: only one of them is text.")
    return _COMPARISONS[type(relation)](np.asarray(left), np.asarray(right))


def _compare_with_literals(
    name: str, relation: ast.cmpop, other_side: ast.expr, columns: _Operands, *, column_is_left: bool
) -> np.ndarray:
    """Compare the column `name` with `other_side`, which is one literal, or a list of them for `in`."""
    nodes = other_side.elts if isinstance(other_side, _LISTS) else [other_side]
    literals = [_literal(node) for node in nodes]
    is_ordering = isinstance(relation, _ORDERINGS)
    has_only_numbers = not any(isinstance(literal, str) for literal in literals)
    column = columns[name]
    if (is_ordering and _has_values(name, columns)) or has_only_numbers:
        column = _as_numbers_if_possible(name, columns)
    _require_comparable(name, column, literals, is_ordering)

    # Text is compared once for each distinct value, and the answers are then spread over the rows.
    values = np.asarray(column.categories, object) if isinstance(column, pd.Categorical) else column
    if _is_text(column) and not is_ordering:
        _notify_of_absent_values(name, set(literals) - set(values) - {""}, columns)
    if isinstance(relation, ast.In):
        passes = pd.Series(values).isin(literals).to_numpy().copy()  # pandas gives a read-only view
    elif isinstance(relation, ast.NotIn):
        passes = ~pd.Series(values).isin(literals).to_numpy()
    elif column_is_left:
        passes = _COMPARISONS[type(relation)](values, literals[0])
    else:
        passes = _COMPARISONS[type(relation)](literals[0], values)
    return passes[column.codes] if isinstance(column, pd.Categorical) else passes


def _require_comparable(name: str, column: Column, literals: list[str | float], is_ordering: bool) -> None:
    """Raise an error if a column of text is compared with a number, or a column of numbers with text."""
    for literal in literals:
        if isinstance(literal, str) == _is_text(column):
            continue
        if not _is_text(column):
            content = "numbers, so leave out the quotes"
        elif is_ordering:
            content = "text"
        else:
            content = "text, so put the value in quotes"
        raise ActstoreError(f"In where, {name} cannot be compared with {literal!r}: it holds {content}.")


def _as_numbers_if_possible(name: str, columns: _Operands) -> Column:
    """Convert a column of text to numbers if most of its values are numbers. Return any other column as it is.

    A few cells such as `NA` make a whole column text, and as text 10 is less than 2. Such cells become NaN.
    """
    column = columns[name]
    if not isinstance(column, pd.Categorical):
        return column
    distinct = columns.distinct(name).tolist()
    non_numbers = strays_among_numbers(distinct)
    if non_numbers:
        listed = " and ".join(map(repr, non_numbers[:3]))
        notify(f"In where, {name} is compared as numbers, and {listed} as having none.")
    else:
        # A column of text can hold only numbers in a copy of a store that left the other cells behind.
        has_only_numbers = all(NUMBER.fullmatch(value) for value in distinct if value)
        if not has_only_numbers:
            return column
    numbers = [float(value) if NUMBER.fullmatch(value) else np.nan for value in column.categories.tolist()]
    return np.array(numbers)[column.codes]


def _has_values(name: str, columns: _Operands) -> bool:
    """Tell whether a column holds anything but empty text."""
    return not _is_text(columns[name]) or any(columns.distinct(name))


def _is_text(column: Column) -> bool:
    return isinstance(column, pd.Categorical)


def _notify_of_absent_values(name: str, absent_here: set[Any], columns: _Operands) -> None:
    """Warn of the values in `absent_here` that the column has nowhere in the store, since they may be misspelt."""
    absent = [value for value in absent_here if value not in columns.distinct(name)]
    if absent:
        listed = " or ".join(map(repr, sorted(absent)[:5]))
        notify(f"In where, {name} is never {listed}. Check spelling and case.")
