"""Python's name binding rules: which names a block of code binds, and in which scope."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class Import(NamedTuple):
    """An imported module, or the attribute `name` of that module."""

    module: str
    name: str | None = None


@dataclass(eq=False)
class Scope:
    """The names that one function, class body, comprehension or top-level statement binds."""

    parent: Scope | None = None
    is_class: bool = False
    variables: set[str] = field(default_factory=set)
    imports: dict[str, list[Import]] = field(default_factory=dict)
    global_names: set[str] = field(default_factory=set)
    import_statements: list[ast.Import | ast.ImportFrom] = field(default_factory=list)

    def find_binding_scope(self, name: str) -> Scope | None:
        """Return the scope in which `name` is looked up, or None for the module's scope."""
        scope: Scope | None = self
        while scope is not None:
            if scope is self or not scope.is_class:
                if name in scope.global_names:
                    return None
                if name in scope.variables or name in scope.imports:
                    return scope
            scope = scope.parent
        return None

    def is_import_alias(self, name: str) -> bool:
        """Return whether `name` refers to one imported object throughout this scope."""
        if self.is_class or name in self.variables or name in self.global_names:
            return False
        return len(set(self.imports.get(name, ()))) == 1


def build_scope(nodes: Iterable[ast.AST], package: str, parent: Scope | None = None) -> Scope:
    """Collect the bindings of `nodes`. Relative imports are resolved against `package`."""
    scope = Scope(parent)
    nonlocal_names: set[str] = set()
    pending = list(nodes)[::-1]
    while pending:
        node = pending.pop()
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        match node:
            case ast.Name(name, context):
                if not isinstance(context, ast.Load):
                    scope.variables.add(name)
                continue
            case ast.Constant():
                continue
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                scope.variables.add(name)
                children = [*node.decorator_list, node.args]
            case ast.ClassDef(name):
                scope.variables.add(name)
                children = [*node.decorator_list, *node.bases, *node.keywords]
            case ast.Lambda(arguments):
                children = [arguments]
            case ast.comprehension():  # its target is in a scope of its own, but `:=` is not
                children = [node.iter, *node.ifs]
            case ast.Import() | ast.ImportFrom():
                scope.import_statements.append(node)
                for name, imported in list_import_bindings(node, package):
                    scope.imports.setdefault(name, []).append(imported)
            case ast.Global(names):
                scope.global_names.update(names)
            case ast.Nonlocal(names):
                nonlocal_names.update(names)
            case ast.ExceptHandler(name=str(name)) | ast.MatchMapping(rest=str(name)):
                scope.variables.add(name)
            case ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
                scope.variables.add(name)
        pending += list(children)[::-1]
    scope.variables -= nonlocal_names
    return scope


def list_import_bindings(
    statement: ast.Import | ast.ImportFrom, package: str
) -> Iterator[tuple[str, Import]]:
    """Yield each name that `statement` binds, with the object that it imports."""
    for alias in statement.names:
        if isinstance(statement, ast.ImportFrom):
            module = _get_absolute_module(statement, package)
            yield alias.asname or alias.name, Import(module, alias.name)
        elif alias.asname:
            yield alias.asname, Import(alias.name)
        else:
            top_level_name = alias.name.partition(".")[0]
            yield top_level_name, Import(top_level_name)


def list_imported_modules(statement: ast.Import | ast.ImportFrom, package: str) -> list[str]:
    """Return the names of all modules that `statement` may execute, parent packages first."""
    paths = [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        paths = [f"{_get_absolute_module(statement, package)}.{name}" for name in paths]
    return [module for path in paths for module in list_parent_modules(path)]


def list_parent_modules(module: str) -> list[str]:
    """Return `["a", "a.b", "a.b.c"]` for the module `"a.b.c"`."""
    parts = module.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _get_absolute_module(statement: ast.ImportFrom, package: str) -> str:
    parts = []
    if statement.level:
        parts = [package.rsplit(".", statement.level - 1)[0]]
    return ".".join(filter(None, [*parts, statement.module]))
