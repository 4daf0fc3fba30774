"""Fingerprints of single functions and methods, for code that a job's output does not vouch for.

`SourceIndex` hashes all that a definition reaches. Here a unit's hash covers only its own syntax
and the constants and private functions that it uses. A public function or class that it uses is a
unit of its own, and enters by name. Blocks that end in `raise` are reduced to that keyword.
"""

import ast
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hedgelens.cache.hashing import hash_json
from hedgelens.cache.source_coverage import Coverage, is_error_path
from hedgelens.cache.source_modules import WHOLE_MODULE, ModuleTable, Symbol
from hedgelens.cache.source_summary import Summarizer, Summary

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True, eq=False)
class Unit:
    """A top-level definition or a method. A class's own unit is its body without the methods."""

    symbol: Symbol
    method_name: str | None
    path: Path
    node: ast.stmt
    summary: Summary

    @property
    def name(self) -> str:
        """The dotted name, without the package."""
        parts = self.symbol.module.partition(".")[2], self.symbol.name, self.method_name
        return ".".join(filter(None, parts))

    @property
    def is_function(self) -> bool:
        return isinstance(self.node, _FUNCTIONS)

    @property
    def is_private(self) -> bool:
        """Whether its name is omitted from hashes, as that of a constant is too."""
        name = self.method_name or self.symbol.name
        if name.startswith("_"):
            return not name.endswith("__")
        return not (self.is_function or isinstance(self.node, ast.ClassDef))

    def find_gaps(self, coverage: Coverage) -> list[int]:
        """Return the lines of which `coverage` does not show that every branch has run.

        The alternatives of a regular expression are not measured, so one is always a gap.
        """
        if isinstance(self.node, _FUNCTIONS):
            return coverage[self.path].find_gaps(self.node)
        return [
            node.lineno
            for node in ast.walk(self.node)
            if isinstance(node, ast.Call)
            and ast.unparse(node.func) in ("re.compile", "regex.compile")
        ]


class UnitIndex:
    """Splits the definitions of `package` into units. The modules in `inert` have none."""

    def __init__(
        self, package: Path, inert: Sequence[str], logging_module: str = "progress"
    ) -> None:
        self._modules = ModuleTable(package, ())
        self._inert_prefixes = tuple(f"{package.name}.{name}." for name in inert)
        self._logging_module = f"{package.name}.{logging_module}"
        self._units: dict[Symbol, list[Unit]] = {}

    def list_reachable_units(
        self,
        roots: Iterable[Symbol],
        barriers: Collection[Symbol],
        is_excluded: Callable[[Unit], bool],
    ) -> list[Unit]:
        """Return the units that `roots` reach without passing through any of `barriers`.

        Excluded units are omitted, and so are the private units that only they use.

        Raises:
            LookupError: If a root is not defined.
        """
        pending = list(roots)
        for root in pending:
            if not self._get_units(root):
                raise LookupError(f"Cannot find the source of {root.module}.{root.name}.")
        reached: dict[Symbol, list[Unit]] = {}
        while pending:
            symbol = pending.pop()
            if symbol not in reached:
                reached[symbol] = self._get_units(symbol)
                for unit in reached[symbol]:
                    used_symbols = (reference.symbol for reference in unit.summary.references)
                    pending += [used for used in used_symbols if used not in barriers]

        candidates = [unit for units in reached.values() for unit in units if not is_excluded(unit)]
        selected = [unit for unit in candidates if not unit.is_private]
        private_units = [unit for unit in candidates if unit.is_private]
        for user in selected:  # grows while it is iterated
            used_units = [unit for unit in private_units if _is_used_by(unit, user)]
            selected += used_units
            private_units = [unit for unit in private_units if unit not in used_units]
        return selected

    def fingerprint_unit(self, unit: Unit, callers: tuple[Unit, ...] = ()) -> str:
        """Hash `unit`. `callers` are the units whose hashes are being computed from it."""
        if unit in callers:
            return f"recursion {callers.index(unit)}"
        callers = (*callers, unit)
        summary = unit.summary
        references = [self._describe_symbol(item.symbol, callers) for item in summary.references]
        attributes = [
            self._describe_attribute(name, callers) for name in summary.private_attributes
        ]
        parameters = [] if unit.is_private else summary.parameters
        return hash_json([summary.syntax_hash, references, attributes, parameters])

    def _describe_symbol(self, symbol: Symbol, callers: tuple[Unit, ...]) -> object:
        units = self._get_units(symbol)
        if symbol == callers[-1].symbol:
            return "own definition"
        if symbol.module == self._logging_module:
            return "logging"
        if not units or not units[0].is_private:
            return symbol.name
        if isinstance(units[0].node, ast.ClassDef):
            method_names = [unit.method_name for unit in units[1:] if not unit.is_private]
            return [self.fingerprint_unit(units[0], callers), method_names]
        return [self.fingerprint_unit(unit, callers) for unit in units]

    def _describe_attribute(self, name: str, callers: tuple[Unit, ...]) -> object:
        """Describe a private method by its hash, and a private variable by its index."""
        for depth, units in enumerate(self._list_class_hierarchy(callers[-1].symbol)):
            if methods := [unit for unit in units if unit.method_name == name]:
                return [self.fingerprint_unit(method, callers) for method in methods]
            variables = dict.fromkeys(
                attribute
                for unit in units
                for attribute in unit.summary.private_attributes
                if attribute in unit.summary.assigned_attributes and attribute != unit.method_name
            )
            if name in variables:
                return [depth, list(variables).index(name)]
        return name

    def _list_class_hierarchy(self, symbol: Symbol) -> Iterator[list[Unit]]:
        """Yield the units of the class `symbol`, and then those of each of its base classes."""
        units = self._get_units(symbol)
        if units and isinstance(units[0].node, ast.ClassDef):
            yield units
            for base in units[0].node.bases:
                name = base.value if isinstance(base, ast.Subscript) else base
                for reference in self._summarize(symbol, ast.Expr(name)).references:
                    yield from self._list_class_hierarchy(reference.symbol)

    def _get_units(self, symbol: Symbol) -> list[Unit]:
        if symbol not in self._units:
            self._units[symbol] = list(self._split_definition(symbol))
        return self._units[symbol]

    def _split_definition(self, symbol: Symbol) -> Iterator[Unit]:
        module = self._modules.get_module(symbol.module)
        if module is None or f"{symbol.module}.".startswith(self._inert_prefixes):
            return
        if symbol.name == WHOLE_MODULE:
            for name in module.statements:
                yield from self._get_units(Symbol(symbol.module, name))
        for statement in module.statements.get(symbol.name, ()):
            _prune_error_paths(statement)
            if not isinstance(statement, ast.ClassDef):
                yield Unit(symbol, None, module.path, statement, self._summarize(symbol, statement))
                continue
            fields = [node for node in statement.body if not isinstance(node, _FUNCTIONS)]
            header = statement.name, statement.bases, statement.keywords
            node = ast.ClassDef(*header, fields, statement.decorator_list)
            yield Unit(symbol, None, module.path, node, self._summarize(symbol, node))
            for method in statement.body:
                if isinstance(method, _FUNCTIONS):
                    summary = self._summarize(symbol, ast.ClassDef(statement.name, body=[method]))
                    yield Unit(symbol, method.name, module.path, method, summary)

    def _summarize(self, symbol: Symbol, statement: ast.stmt) -> Summary:
        summarizer = Summarizer(self._modules, symbol, self._logging_module)
        return summarizer.summarize_statement(statement)


def _is_used_by(unit: Unit, user: Unit) -> bool:
    if unit.method_name:
        return unit.method_name in user.summary.loaded_attributes
    return any(reference.symbol == unit.symbol for reference in user.summary.references)


def _prune_error_paths(statement: ast.stmt) -> None:
    """Reduce each error path in `statement` to a bare `raise`, in place."""
    for node in ast.walk(statement):
        if isinstance(node, ast.If | ast.ExceptHandler) and is_error_path(node.body):
            node.body = node.body[-1:]
        elif isinstance(node, ast.Raise):
            # The class is kept, since it determines which handler catches the exception.
            raised = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
            is_class = isinstance(raised, ast.Name) and raised.id.endswith("Error")
            node.exc, node.cause = raised if is_class else None, None
