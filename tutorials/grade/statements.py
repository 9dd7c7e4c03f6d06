"""Splits code cells into top-level statements, and notes the names that each reads and writes."""

import ast
import dis
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

from IPython.core.inputtransformer2 import TransformerManager

_PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)
_WRAPPING_MAGIC = re.compile(r"^%%(?:time|capture|prun)\b.*|^([ \t]*)%time[ \t]+", re.MULTILINE)
_BLOCK_START = re.compile(r"^(?![\s#)\]}]|(?:else|elif|except|finally)\b)(?=.)", re.MULTILINE)
_BINDING = re.compile(r"(?:def|class)\s+(\w+)|(\w+)\s*=")
_MAX_BLOCKS = 30  # per statement, which spans several if a docstring's lines are unindented
_MUTABLE_NODES = (ast.Call, ast.Dict, ast.List, ast.Set, ast.comprehension)


@dataclass
class Statement:
    cell: int
    source: str  # padded with empty lines, to keep the cell's line numbers
    kind: type[ast.stmt] = ast.stmt
    binds: set[str] = field(default_factory=set)
    reads: set[str] = field(default_factory=set)  # when it runs
    reads_later: set[str] = field(default_factory=set)  # when a function in it is called
    mutates: set[str] = field(default_factory=set)  # in place, or through a function it calls

    @property
    def is_definition(self) -> bool:
        return self.kind in (ast.FunctionDef, ast.ClassDef)

    @property
    def is_import(self) -> bool:
        return self.kind in (ast.Import, ast.ImportFrom)

    @property
    def always_binds(self) -> bool:
        return self.is_definition or self.kind in (ast.Assign, ast.AnnAssign, ast.ImportFrom)


def split_cells(cells: dict[int, str]) -> list[Statement]:
    """A notebook's statements, in order. One with a syntax error is kept, and fails when run."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the student's style
        pairs = [pair for cell, text in cells.items() for pair in _split(cell, _to_python(text))]
    containers: set[str] = set()
    for statement, node in pairs:
        if isinstance(node, ast.Assign | ast.AnnAssign) and any(
            isinstance(part, _MUTABLE_NODES) for part in ast.walk(node)
        ):
            containers |= statement.binds
    objects = containers.union(*(s.binds for s, _ in pairs if s.kind is ast.ClassDef))
    effects: dict[str, set[str]] = {}  # function -> the globals that calling it changes
    for statement, node in pairs:
        changed = statement.mutates | (set(_mutated_names(node)) & objects)
        if statement.is_definition:
            effects |= dict.fromkeys(
                statement.binds, changed & (statement.reads_later | statement.mutates)
            )
            changed = set()
        statement.mutates = changed.union(*(effects.get(name, ()) for name in statement.reads))
    return [statement for statement, _ in pairs]


def _to_python(cell: str) -> str:
    """The cell with each `!command` and `%magic` turned into a call on `get_ipython()`."""
    cell = _WRAPPING_MAGIC.sub(r"\1", cell)
    try:
        python: str = TransformerManager().transform_cell(cell)  # type: ignore[no-untyped-call]
    except Exception:  # its tokenizer gives up on some broken cells
        return cell
    return cell.removesuffix(cell.lstrip("\n")) + python  # it drops the leading empty lines


def _split(cell: int, text: str) -> Iterator[tuple[Statement, ast.AST]]:
    """Parse the cell piece by piece, so that a syntax error affects only its own statement."""
    blocks = _BLOCK_START.split(text)
    start = line = 0
    while start < len(blocks):
        for stop in [*range(start + 1, min(start + _MAX_BLOCKS, len(blocks))), len(blocks)]:
            piece = "".join(blocks[start:stop])
            try:
                found = [(_analyze(cell, piece, line, n), n) for n in ast.parse(piece).body]
            except _PARSE_ERRORS:
                continue
            yield from found
            break
        else:
            stop, piece = start + 1, blocks[start]
            broken = Statement(cell, "\n" * line + piece)
            if name := _BINDING.match(piece):
                broken.kind = ast.FunctionDef if name[1] else ast.Assign
                broken.binds = {name[1] or name[2]}
            yield broken, ast.Pass()
        start, line = stop, line + piece.count("\n")


def _analyze(cell: int, piece: str, line: int, node: ast.stmt) -> Statement:
    if getattr(node, "decorator_list", None):
        source = piece  # a node's own text leaves out its decorators
    else:
        source = "\n" * (node.lineno - 1) + (ast.get_source_segment(piece, node) or "")
    statement = Statement(cell, "\n" * line + source, type(node))
    if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
        statement.binds.add("*")
    # Bytecode says exactly which names are global, while the AST would need Python's scope rules.
    top = compile(source, "<cell>", "exec")
    for code in _code_objects(top):
        for instruction in dis.get_instructions(code):
            if code is top and instruction.opname in ("STORE_NAME", "STORE_GLOBAL"):
                statement.binds.add(instruction.argval)
            elif instruction.opname == "STORE_GLOBAL":
                statement.mutates.add(instruction.argval)
            elif instruction.opname == "LOAD_GLOBAL" and code is not top:
                statement.reads_later.add(instruction.argval)
            elif (
                instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL")
                and instruction.argval not in statement.binds
            ):
                statement.reads.add(instruction.argval)
    if not statement.is_definition:
        statement.reads |= statement.reads_later  # a comprehension runs at once
    return statement


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _mutated_names(statement: ast.AST) -> Iterator[str]:
    """The names that may be mutated: `x` in `x[0] = 1`, `x.a = 1`, `x.append(1)` and `fill(x)`."""
    for node in ast.walk(statement):
        targets: list[ast.expr] = []
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            targets = [node]
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if isinstance(call.func, ast.Attribute):
                targets = [call.func]
            elif getattr(call.func, "id", "") not in ("check", "display", "print"):
                targets = call.args
        for target in targets:
            while isinstance(target, ast.Attribute | ast.Subscript):
                target = target.value
            if isinstance(target, ast.Name):
                yield target.id
