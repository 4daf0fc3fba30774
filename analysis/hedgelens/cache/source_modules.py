"""Locates and parses the modules of the package and of a project, and resolves their names."""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hedgelens.cache.source_scopes import Import, build_scope, list_imported_modules
from hedgelens.errors import InputError

WHOLE_MODULE = "*"
IMPORT_EFFECTS = "<import>"  # the top-level statements that are neither imports nor definitions
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.TypeAlias)


class Symbol(NamedTuple):
    """A top-level name of an indexed module, `WHOLE_MODULE` or `IMPORT_EFFECTS`."""

    module: str
    name: str


type Target = Symbol | str  # a string is the dotted path of a builtin or of a library's object


@dataclass
class Module:
    """The top level of one parsed module.

    `barrier_lines` are the lines of statements that may change an existing global. The value of
    a later statement depends on which of them precede it.
    """

    package: str
    path: Path
    statements: dict[str, list[ast.stmt]] = field(default_factory=dict)
    aliases: dict[str, Import] = field(default_factory=dict)
    imported_modules: list[str] = field(default_factory=list)
    star_imported_libraries: list[str] = field(default_factory=list)
    barrier_lines: list[int] = field(default_factory=list)

    def list_names(self) -> list[str]:
        """Return the defined and the imported names, sorted."""
        return sorted({*self.statements, *self.aliases} - {IMPORT_EFFECTS})


class ModuleTable:
    """Parses each module on first use. No module is imported."""

    def __init__(self, package: Path, project_directories: Sequence[Path]) -> None:
        self._package = package
        self._project_directories = project_directories
        self._modules: dict[str, Module | None] = {}

    def get_module(self, name: str) -> Module | None:
        """Return the module called `name`, or None if it is in neither package nor project."""
        if name not in self._modules:
            self._modules[name] = None
            if path := self._find_path(name):
                self._parse_module(name, path)
        return self._modules[name]

    def list_submodules(self, name: str) -> list[str]:
        """Return the modules in the package `name`, or the project's modules if `name` is empty."""
        directories = self._project_directories
        if name:
            module = self.get_module(name)
            directories = [module.path.parent] if module and module.package == name else []
        stems = {path.stem for directory in directories for path in directory.glob("[!.]*")}
        names = (f"{name}.{stem}".lstrip(".") for stem in sorted(stems - {"__init__"}))
        return [name for name in names if self.get_module(name)]

    def resolve_global(self, module_name: str, name: str) -> Target:
        """Return what the global variable `name` refers to in the module `module_name`."""
        module = self.get_module(module_name)
        assert module
        if name in module.aliases:
            return self.resolve_import(module.aliases[name])
        if name in module.statements:
            return Symbol(module_name, name)
        return "|".join([*module.star_imported_libraries, name])

    def resolve_import(self, imported: Import) -> Target:
        """Follow `imported` through re-exports to a definition, a module or a library."""
        visited = set()
        while imported.name is not None:
            module_name, name = imported.module, imported.name
            module = self.get_module(module_name)
            if module is None:
                return f"{module_name}.{name}"
            if name in module.aliases and imported not in visited:
                visited.add(imported)
                imported = module.aliases[name]
            elif name not in module.statements and self.get_module(f"{module_name}.{name}"):
                imported = Import(f"{module_name}.{name}")
            else:
                return Symbol(module_name, name)
        if self.get_module(imported.module):
            return Symbol(imported.module, WHOLE_MODULE)
        return imported.module

    def _find_path(self, name: str) -> Path | None:
        """Return the module's file. That of a namespace package does not exist."""
        parts = name.split(".")
        if not all(part and not part.startswith(WHOLE_MODULE) for part in parts):
            return None
        is_in_package = parts[0] == self._package.name
        for root in [self._package.parent] if is_in_package else self._project_directories:
            directory = root.joinpath(*parts)
            for path in (directory / "__init__.py", directory.with_suffix(".py")):
                if path.is_file():
                    return path
            if directory.is_dir() and any(directory.rglob("*.py")):
                return directory / "__init__.py"
        return None

    def _parse_module(self, name: str, path: Path) -> None:
        try:
            body = ast.parse(path.read_bytes(), path).body if path.is_file() else []
        except SyntaxError as error:
            del self._modules[name]
            raise InputError(f"{path}, line {error.lineno}: {error.msg}.") from None
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        module = self._modules[name] = Module(package, path)  # a star import may be circular
        imports: dict[str, set[Import]] = {}
        for statement in _list_executed_statements(body):
            self._add_statement(module, statement, imports)
        for alias, imported in imports.items():
            only_imports = all(map(is_import, module.statements[alias]))
            if only_imports and len(imported) == 1:
                module.aliases[alias] = imported.pop()
                del module.statements[alias]

    def _add_statement(
        self, module: Module, statement: ast.stmt, imports: dict[str, set[Import]]
    ) -> None:
        scope = build_scope([statement], module.package)
        for imported in scope.imports.pop(WHOLE_MODULE, []):
            if source := self.get_module(imported.module):
                for name in _list_exported_names(source):
                    scope.imports[name] = [Import(imported.module, name)]
            else:
                module.star_imported_libraries.append(imported.module)
        for name, targets in scope.imports.items():
            imports.setdefault(name, set()).update(targets)
        for import_statement in scope.import_statements:
            if not getattr(import_statement, "is_lazy", False):
                module.imported_modules += list_imported_modules(import_statement, module.package)

        names = {*scope.variables, *scope.imports}
        if _has_import_effect(statement):
            names.add(IMPORT_EFFECTS)
        is_rebinding = not scope.variables.isdisjoint(module.statements)
        if IMPORT_EFFECTS in names or is_rebinding or _may_advance_state(statement, module):
            module.barrier_lines.append(statement.lineno)
        for name in names:
            module.statements.setdefault(name, []).append(statement)


def is_import(node: ast.AST) -> bool:
    """Return whether `node` is an import statement."""
    return isinstance(node, ast.Import | ast.ImportFrom)


def is_docstring(node: ast.AST) -> bool:
    """Return whether `node` is a statement that consists of a constant."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _list_executed_statements(body: Iterable[ast.stmt]) -> Iterable[ast.stmt]:
    """Omit docstrings and the `__main__` block, and unwrap `if TYPE_CHECKING` for its imports."""
    for statement in body:
        match statement:
            case ast.If(
                ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), _, orelse
            ):
                yield from orelse
            case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
                yield from filter(is_import, statement.body)
                yield from statement.orelse
            case _ if not is_docstring(statement):
                yield statement


def _has_import_effect(statement: ast.stmt) -> bool:
    if isinstance(statement, _ASSIGNMENTS):
        return any(
            isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
            for node in ast.walk(statement)
        )
    return not (is_import(statement) or isinstance(statement, DEFINITIONS))


def _may_advance_state(statement: ast.stmt, module: Module) -> bool:
    """Detect an assignment such as `SAMPLE = GENERATOR.normal()` or `ID = next(COUNTER)`."""
    if not isinstance(statement, _ASSIGNMENTS):
        return False
    for node in ast.walk(statement):
        match node:
            case ast.Call(ast.Attribute(ast.Name(name))) | ast.Call(_, [ast.Name(name), *_]):
                for binding in module.statements.get(name, ()):
                    if isinstance(getattr(binding, "value", None), ast.Call):
                        return True
    return False


def _list_exported_names(module: Module) -> list[str]:
    """Return the names that `from module import *` binds."""
    match module.statements.get("__all__"):
        case None:
            return [name for name in module.list_names() if not name.startswith("_")]
        case [ast.Assign(value=ast.List(items) | ast.Tuple(items))]:
            names = [str(item.value) for item in items if isinstance(item, ast.Constant)]
            if len(names) == len(items):
                return names
    return module.list_names()
