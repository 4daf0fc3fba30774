"""The fingerprint of the source code that a function can reach, computed without importing it.

The top-level definitions and their references form a graph. A fingerprint hashes the subgraph that
is reachable from the given roots, with its nodes numbered in traversal order. The module and the
private name of a definition therefore do not affect it, but which definition a name refers to does.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hedgelens.cache.hashing import hash_json
from hedgelens.cache.source_modules import IMPORT_EFFECTS, ModuleTable, Symbol
from hedgelens.cache.source_scopes import Import, list_parent_modules
from hedgelens.cache.source_summary import Detail, Summarizer, Summary

type Subgraph = dict[Symbol, Summary]  # in traversal order


class _Registration(NamedTuple):
    """A `definition` that modifies `variables` at import time, through the functions `writers`."""

    definition: Symbol
    variables: set[Symbol]
    writers: set[Symbol]


class SourceIndex:
    """Computes source fingerprints. Each file is parsed at most once.

    Args:
        package: The directory of the package.
        project_directories: Further import roots, such as a project's `analysis/` directory. The
            file `helpers.py` in one of them is the module `helpers`.
        inert: Modules or subpackages of `package` whose source is excluded. Only the names that
            other code uses from them count.
        logging_module: The module of `package` whose functions only display their arguments.
        local_name_readers: Modules of `package` that read the `__name__` of no indexed function
            but their own.
    """

    def __init__(
        self,
        package: Path,
        project_directories: Sequence[Path] = (),
        *,
        inert: Sequence[str] = (),
        logging_module: str = "progress",
        local_name_readers: Sequence[str] = (),
    ) -> None:
        self._local_name_readers = {f"{package.name}.{name}" for name in local_name_readers}
        self._package = package
        self._modules = ModuleTable(package, project_directories)
        self._inert_prefixes = tuple(f"{package.name}.{name}." for name in inert)
        self._logging_module = f"{package.name}.{logging_module}"
        self._summaries: dict[tuple[Symbol, Detail], Summary] = {}
        self._registrations: dict[str, list[_Registration]] = {}
        self._fingerprints: dict[tuple[tuple[str, str], ...], str] = {}

    def fingerprint(self, *roots: tuple[str, str]) -> str:
        """Hash all source that the `(module, name)` pairs `roots` can reach, in any order.

        Raises:
            LookupError: If a root is not a top-level name of an indexed module.
        """
        if roots not in self._fingerprints:
            symbols = [self._resolve_root(*root) for root in roots]
            self._fingerprints[roots] = self._hash_reachable_source(symbols)
        return self._fingerprints[roots]

    def is_indexed(self, module: str, name: str) -> bool:
        """Return whether `name` is a top-level name of a module of the package or the project."""
        parsed = self._modules.get_module(module)
        return parsed is not None and (name in parsed.statements or name in parsed.aliases)

    def list_definitions(self, *subpackages: str) -> list[tuple[str, str]]:
        """Return a `(module, name)` pair for each definition in the modules of `subpackages`."""
        return [
            (module, name)
            for subpackage in subpackages
            for module in self._modules.list_submodules(f"{self._package.name}.{subpackage}")
            if (parsed := self._modules.get_module(module))
            for name in parsed.statements
        ]

    def _resolve_root(self, module: str, name: str) -> Symbol:
        if self.is_indexed(module, name):
            target = self._modules.resolve_import(Import(module, name))
            if isinstance(target, Symbol):
                return target
        raise LookupError(
            f"Cannot find the source of {module}.{name}; expected a definition at the top level "
            f"of a module of {self._package.name} or of the project."
        )

    def _hash_reachable_source(self, roots: list[Symbol]) -> str:
        def get_sort_key(root: Symbol) -> tuple[bool, str, Symbol]:
            # Private names and constants come last, since by then most have been numbered.
            is_anonymous = root.name.startswith("_") or root.name.isupper()
            return is_anonymous, self._get_summary(root).syntax_hash, root

        roots = sorted(set(roots), key=get_sort_key)
        details: dict[Symbol, Detail] = {}
        while True:  # a detail that is observed may refer to further definitions
            subgraph = self._collect_subgraph(roots, details)
            observed = self._find_observed_details(subgraph)
            if observed == details:
                return hash_json(_describe_subgraph(subgraph, roots, self._local_name_readers))
            details = observed

    def _collect_subgraph(self, roots: list[Symbol], details: dict[Symbol, Detail]) -> Subgraph:
        """Return what `roots` refer to, and the import-time code that can affect it."""
        subgraph: Subgraph = {}
        pending = roots[::-1]
        while pending:
            while pending:
                symbol = pending.pop()
                if symbol not in subgraph:
                    summary = self._get_summary(symbol, details.get(symbol, Detail.NONE))
                    subgraph[symbol] = summary
                    pending += [reference.symbol for reference in reversed(summary.references)]
            import_time_code = self._find_import_time_code(subgraph)
            pending = [symbol for symbol in import_time_code if symbol not in subgraph][::-1]
        return subgraph

    def _find_import_time_code(self, subgraph: Subgraph) -> Iterator[Symbol]:
        for module_name in self._list_executed_modules(subgraph):
            if self.is_indexed(module_name, IMPORT_EFFECTS):
                yield Symbol(module_name, IMPORT_EFFECTS)
            for registration in self._get_registrations(module_name):
                if any(
                    reference.symbol in registration.variables and reference.symbol != user
                    for user, summary in subgraph.items()
                    if user not in registration.writers
                    for reference in summary.references
                ):
                    yield registration.definition

    def _list_executed_modules(self, subgraph: Subgraph) -> list[str]:
        """Return the modules that are imported in order to run `subgraph`, in execution order."""
        visited: set[str] = set()
        executed: list[str] = []

        def visit(names: Iterable[str]) -> None:
            for name in names:
                if name not in visited:
                    visited.add(name)
                    if not self._is_inert(name) and (module := self._modules.get_module(name)):
                        visit(module.imported_modules)
                        executed.append(name)

        for symbol, summary in subgraph.items():
            if symbol.module not in visited:
                visit(list_parent_modules(symbol.module))
            visit(summary.imported_modules)
        return executed

    def _get_registrations(self, module_name: str) -> list[_Registration]:
        if module_name not in self._registrations:
            module = self._modules.get_module(module_name)
            assert module
            definitions = (Symbol(module_name, name) for name in module.statements)
            candidates = map(self._trace_import_time_writes, definitions)
            self._registrations[module_name] = [
                candidate for candidate in candidates if candidate.variables
            ]
        return self._registrations[module_name]

    def _trace_import_time_writes(self, definition: Symbol) -> _Registration:
        """Follow the import-time calls of `definition`, each within the module of its callee."""
        summarizer = Summarizer(self._modules, definition, self._logging_module)
        references = summarizer.summarize_import_time_calls().references
        variables = {reference.symbol for reference in references if reference.is_write}
        pending = [reference.symbol for reference in references if reference.keywords is not None]
        writers: set[Symbol] = set()
        while pending:
            callee = pending.pop()
            if callee not in writers:
                writers.add(callee)
                for reference in self._get_summary(callee).references:
                    if reference.is_write and reference.symbol != callee:
                        variables.add(reference.symbol)
                    elif reference.symbol.module == callee.module:
                        pending.append(reference.symbol)
        return _Registration(definition, variables, writers)

    def _find_observed_details(self, subgraph: Subgraph) -> dict[Symbol, Detail]:
        """Return the messages, annotations and docstrings that `subgraph` can read as values."""
        details: dict[Symbol, Detail] = {}

        def add_detail(symbols: Iterable[Symbol], detail: Detail) -> None:
            for symbol in symbols:
                details[symbol] = details.get(symbol, Detail.NONE) | detail

        for symbol, summary in subgraph.items():
            add_detail(summary.introspected, Detail.ANNOTATIONS)
            if Detail.DOCSTRINGS in summary.reads:
                add_detail(subgraph, Detail.DOCSTRINGS)
            if Detail.MESSAGES in summary.reads:
                add_detail(self._collect_subgraph([symbol], {}), Detail.MESSAGES)
        return details

    def _get_summary(self, symbol: Symbol, details: Detail = Detail.NONE) -> Summary:
        if (symbol, details) not in self._summaries:
            if self._is_inert(symbol.module):
                is_logging = symbol.module == self._logging_module
                summary = Summary("logging" if is_logging else f"inert {symbol.name}")
            else:
                summarizer = Summarizer(self._modules, symbol, self._logging_module, details)
                summary = summarizer.summarize_definition()
            self._summaries[symbol, details] = summary
        return self._summaries[symbol, details]

    def _is_inert(self, module: str) -> bool:
        return f"{module}.".startswith(self._inert_prefixes)


def _describe_subgraph(
    subgraph: Subgraph, roots: Sequence[Symbol], local_name_readers: set[str]
) -> list[object]:
    """Return a JSON value with the syntax and edges of `subgraph`, and the names that it reads."""
    numbers = {symbol: number for number, symbol in enumerate(subgraph)}
    reads = Detail.NONE
    used_as_values: set[Symbol] = set()
    keywords: set[tuple[Symbol, str]] = set()
    for symbol, summary in subgraph.items():
        if symbol.module in local_name_readers:
            reads |= summary.reads & ~Detail.FUNCTION_NAMES
        else:
            reads |= summary.reads
        if summary.is_decorated:
            used_as_values.add(symbol)
        for reference in summary.references:
            if reference.keywords is None:
                used_as_values.add(reference.symbol)
            else:
                keywords.update((reference.symbol, keyword) for keyword in reference.keywords)
    attribute_numbers = {}
    if Detail.ATTRIBUTE_NAMES not in reads:
        attribute_numbers = _number_private_attributes(subgraph)
    indirectly_called = used_as_values.union(roots)

    description: list[object] = [sorted(numbers[root] for root in roots)]
    for symbol, summary in subgraph.items():
        names = []
        if Detail.FUNCTION_NAMES in reads or symbol.module in local_name_readers:
            names += summary.local_function_names
            if summary.has_name and symbol in used_as_values:
                names.append(symbol.name)
        if Detail.CLASS_NAMES in reads and summary.is_class:
            names.append(symbol.name)
        parameters = [
            name if symbol in indirectly_called or (symbol, name) in keywords else None
            for name in summary.parameters
        ]
        edges = [numbers[reference.symbol] for reference in summary.references]
        attributes = [attribute_numbers.get(name, name) for name in summary.private_attributes]
        description.append([summary.syntax_hash, edges, attributes, parameters, names])
    return description


def _number_private_attributes(subgraph: Subgraph) -> dict[str, int]:
    """Number the private attributes that `subgraph` both defines and reads, never by string."""
    assigned: set[str] = set()
    loaded: set[str] = set()
    spelled: set[str] = set()
    for summary in subgraph.values():
        assigned |= summary.assigned_attributes
        loaded |= summary.loaded_attributes
        spelled |= summary.spelled_attributes
    anonymous = (assigned & loaded) - spelled
    names = (name for summary in subgraph.values() for name in summary.private_attributes)
    ordered = dict.fromkeys(name for name in names if name in anonymous)
    return {name: number for number, name in enumerate(ordered)}
