"""Reads bracketed constituency trees, as in the Penn Treebank."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from actstore.corpus.builder import CorpusBuilder
from actstore.corpus.datafile import DataFile
from actstore.corpus.tables import Corpus

MAX_DEPTH = 1000
_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}", "\\/": "/", "\\*": "*"}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))
_ROOTS = ("", "ROOT", "TOP")


@dataclass
class _Node:
    """A bracket that has been opened and not yet closed."""

    line: int
    first_word: int
    atoms: list[str] = field(default_factory=list)  # its label and, for a leaf, its word
    has_children: bool = False


@dataclass
class _Tree:
    """The words and phrases of one sentence."""

    forms: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    phrases: list[tuple[int, int, str]] = field(default_factory=list)  # the first word, last word and label of each


def looks_like_trees(lines: Sequence[str]) -> bool:
    """Tell whether a file starts with nested brackets and a label in capitals, as in `(S (NP`."""
    return bool(re.match(r"\s*\(\s*([A-Z][A-Z0-9=-]*\s*)?\(\s*[A-Z]", " ".join(lines[:3])))


def read_trees(file: DataFile) -> Corpus:
    """Read a text for each tree, with its tags as `xpos` and its phrases in the span table `constituent`."""
    builder = CorpusBuilder()
    for tree in _trees(file):
        ranges = builder.add_words(tree.forms, {"xpos": tree.tags}, document=file.stem)
        for first, last, label in sorted(tree.phrases):
            builder.add_span("constituent", (ranges[first][0], ranges[last][1]), label=label)
    return builder.build(file.plain_name)


def _trees(file: DataFile) -> Iterator[_Tree]:
    """Parse the brackets with a stack, and yield each tree that has any words. A tree may span several lines."""
    tree = _Tree()
    open_nodes: list[_Node] = []
    for number, line in file.lines():
        for piece in re.findall(r"[()]|[^() \t]+", line):
            if piece == "(":
                if len(open_nodes) >= MAX_DEPTH:
                    raise file.error(open_nodes[0].line, f"this tree is over the limit of {MAX_DEPTH} levels deep.")
                if open_nodes:
                    open_nodes[-1].has_children = True
                open_nodes.append(_Node(number, len(tree.forms)))
            elif not open_nodes:
                raise file.error(number, f"{piece!r} stands outside any tree.")
            elif piece != ")":
                open_nodes[-1].atoms.append(piece)
            else:
                _close_node(file, open_nodes.pop(), tree)
                if not open_nodes:
                    if tree.forms:
                        yield tree
                    tree = _Tree()
    if open_nodes:
        raise file.error(open_nodes[0].line, "the tree that starts here lacks a closing bracket.")


def _close_node(file: DataFile, node: _Node, tree: _Tree) -> None:
    """Add a closed bracket to the tree as a word or a phrase. Traces, roots and phrases without words are left out."""
    allowed_atoms = (0, 1) if node.has_children else (0, 2)
    if len(node.atoms) not in allowed_atoms:
        raise file.error(node.line, f"a bracket holds a label and then one word or more brackets, not {node.atoms}.")
    label = node.atoms[0] if node.atoms else ""
    if len(node.atoms) == 2 and label != "-NONE-":
        tree.forms.append(_ESCAPE.sub(lambda escape: _ESCAPES[escape[0]], node.atoms[1]))
        tree.tags.append(label)
    elif node.has_children and label not in _ROOTS and len(tree.forms) > node.first_word:
        category = re.split(r"(?<=\w)[-=]", label)[0]  # NP-SBJ-1 becomes NP
        tree.phrases.append((node.first_word, len(tree.forms) - 1, category))
