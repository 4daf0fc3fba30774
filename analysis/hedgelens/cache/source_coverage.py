"""Branch coverage of the package's source, measured with `sys.monitoring`."""

import ast
import dis
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType

from hedgelens.cache.source_modules import is_docstring

type Position = tuple[int, int]  # a line number and a column

_TOOL_ID = 3  # one of those that Python does not reserve
_EVENTS = sys.monitoring.events
# These compile to no instruction of their own, or to one that the compiler may remove.
_SILENT_STATEMENTS = (ast.Pass, ast.Global, ast.Nonlocal, ast.Try, ast.Break, ast.Continue)


@dataclass
class FileCoverage:
    """What ran in one file.

    Attributes:
        lines: The executed line numbers.
        outcomes: The outcomes of each executed branch, by its start, its end and its opcode.
        lambdas: The start of each instruction of each lambda that was called.
    """

    lines: set[int] = field(default_factory=set)
    outcomes: dict[tuple[Position, Position, str], set[bool]] = field(default_factory=dict)
    lambdas: set[Position] = field(default_factory=set)

    def find_gaps(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[int]:
        """Return the lines of `function` with unexecuted code, or a condition with one outcome.

        Blocks that end in `raise` are exempt, as are the conditions that select them.
        """
        gaps: set[int] = set()
        conditions: list[ast.expr] = []
        inlined_calls: list[ast.expr] = []  # `any(...)` compiles to branches at the name `any`
        pending: list[ast.AST] = list(function.body)
        while pending:
            node = pending.pop()
            if isinstance(node, ast.Raise | ast.Assert) or is_docstring(node):
                continue
            if isinstance(node, ast.If | ast.ExceptHandler) and is_error_path(node.body):
                pending += getattr(node, "orelse", [])
                continue
            pending += ast.iter_child_nodes(node)
            if not self._is_executed(node):
                gaps.add(getattr(node, "lineno", function.lineno))
            match node:
                case ast.If(test) | ast.While(test) | ast.IfExp(test):
                    conditions.append(test)
                case ast.Call(ast.Name() as name, [ast.GeneratorExp()]):
                    inlined_calls.append(name)
                case (
                    ast.BoolOp()
                    | ast.ListComp()
                    | ast.SetComp()
                    | ast.DictComp()
                    | ast.GeneratorExp()
                ):
                    conditions.append(node)
                case ast.match_case(guard=ast.expr() as guard):
                    conditions.append(guard)
        for (start, end, opcode), outcomes in self.outcomes.items():
            if any(_contains_source_range(node, start, end) for node in inlined_calls):
                continue
            # A loop must have run its body, which is its left branch. It need not be exhausted.
            is_complete = True in outcomes if opcode == "FOR_ITER" else len(outcomes) == 2
            if not is_complete and any(
                _contains_source_range(node, start, end) for node in conditions
            ):
                gaps.add(start[0])
        return sorted(gaps)

    def _is_executed(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Lambda):
            return any(_contains_source_range(node.body, start, start) for start in self.lambdas)
        if not isinstance(node, ast.stmt) or isinstance(node, _SILENT_STATEMENTS):
            return True
        if isinstance(node, ast.AnnAssign) and node.value is None:
            return True
        return not self.lines.isdisjoint(range(node.lineno, (node.end_lineno or node.lineno) + 1))


type Coverage = defaultdict[Path, FileCoverage]


def is_error_path(block: list[ast.stmt]) -> bool:
    """Return whether every path through `block` ends in a `raise` statement."""
    exits = (ast.Return, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom)
    has_exit = any(isinstance(node, exits) for statement in block for node in ast.walk(statement))
    return isinstance(block[-1], ast.Raise) and not has_exit


@contextmanager
def measure_coverage(directory: Path) -> Iterator[Coverage]:
    """Yield the coverage of the files under `directory`, which fills while the block runs."""
    coverage: Coverage = defaultdict(FileCoverage)
    monitoring = sys.monitoring
    instructions: dict[tuple[str, CodeType], dict[int, dis.Instruction]] = {}

    def on_start(code: CodeType, offset: int) -> object:
        if code.co_filename.startswith(str(directory)):
            by_offset = {item.offset: item for item in dis.get_instructions(code)}
            instructions[code.co_filename, code] = by_offset
            if code.co_name == "<lambda>":
                starts = (_get_span(item)[0] for item in by_offset.values())
                coverage[Path(code.co_filename)].lambdas.update(starts)
            events = _EVENTS.LINE | _EVENTS.BRANCH_LEFT | _EVENTS.BRANCH_RIGHT
            monitoring.set_local_events(_TOOL_ID, code, events)
        return monitoring.DISABLE

    def on_line(code: CodeType, line: int) -> object:
        coverage[Path(code.co_filename)].lines.add(line)
        return monitoring.DISABLE

    def record_branch(code: CodeType, offset: int, is_left: bool) -> object:
        instruction = instructions[code.co_filename, code][offset]
        branch = *_get_span(instruction), instruction.opname
        coverage[Path(code.co_filename)].outcomes.setdefault(branch, set()).add(is_left)
        return monitoring.DISABLE

    monitoring.use_tool_id(_TOOL_ID, "hedgelens")
    try:
        monitoring.register_callback(_TOOL_ID, _EVENTS.PY_START, on_start)
        monitoring.register_callback(_TOOL_ID, _EVENTS.LINE, on_line)
        monitoring.register_callback(
            _TOOL_ID, _EVENTS.BRANCH_LEFT, lambda code, offset, _: record_branch(code, offset, True)
        )
        monitoring.register_callback(
            _TOOL_ID,
            _EVENTS.BRANCH_RIGHT,
            lambda code, offset, _: record_branch(code, offset, False),
        )
        monitoring.restart_events()
        monitoring.set_events(_TOOL_ID, _EVENTS.PY_START)
        yield coverage
    finally:
        monitoring.free_tool_id(_TOOL_ID)


def _get_span(instruction: dis.Instruction) -> tuple[Position, Position]:
    line, end_line, column, end_column = instruction.positions or dis.Positions()
    return (line or 0, column or 0), (end_line or 0, end_column or 0)


def _contains_source_range(node: ast.expr, start: Position, end: Position) -> bool:
    node_end = node.end_lineno or 0, node.end_col_offset or 0
    return (node.lineno, node.col_offset) <= start and end <= node_end
