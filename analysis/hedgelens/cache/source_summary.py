"""Reduces one top-level definition to a hash of its syntax and a list of its references.

The hash omits what cannot change a value. Local variables are numbered by first use. A reference
to another definition, or to a private attribute, is a placeholder that `SourceIndex` numbers.
"""

import ast
import bisect
import enum
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hedgelens.cache.source_messages import find_side_effects, is_text
from hedgelens.cache.source_modules import (
    DEFINITIONS,
    IMPORT_EFFECTS,
    WHOLE_MODULE,
    ModuleTable,
    Symbol,
    Target,
    is_docstring,
)
from hedgelens.cache.source_scopes import (
    Import,
    Scope,
    build_scope,
    list_import_bindings,
    list_imported_modules,
)

_PRIVATE_ATTRIBUTE = re.compile(r"_[^\W_](\w*[^\W_])?")
_IGNORED_FIELDS = {"ctx", "kind", "type_comment"}
_MUTATING_METHODS = {
    *("add", "append", "clear", "discard", "extend", "insert", "pop", "popitem", "register"),
    *("remove", "reverse", "setdefault", "sort", "update"),
}
# These decorators register no name, and read no annotation of a function.
_TRANSPARENT_DECORATORS = {
    *("classmethod", "property", "staticmethod", "abc.abstractmethod", "contextlib.contextmanager"),
    *("functools.cache", "functools.cached_property", "functools.lru_cache", "functools.wraps"),
    *("dataclasses.dataclass", "typing.final", "typing.overload", "typing.override"),
}
_ANNOTATION_READERS = (
    *("annotationlib.", "functools.singledispatch", "inspect.", "pydantic."),
    "typing.get_type_hints",
)
_MESSAGE_ATTRIBUTES = {"args", "message", "msg", "value"}


class Detail(enum.Flag):
    """Parts of the source that can change a value only if other code reads them."""

    NONE = 0
    MESSAGES = enum.auto()
    ANNOTATIONS = enum.auto()
    DOCSTRINGS = enum.auto()
    FUNCTION_NAMES = enum.auto()
    CLASS_NAMES = enum.auto()
    ATTRIBUTE_NAMES = enum.auto()


class Reference(NamedTuple):
    """One use of `symbol`. `keywords` are those of a direct call, and None for any other use."""

    symbol: Symbol
    keywords: tuple[str, ...] | None
    is_write: bool


@dataclass
class Summary:
    """What `SourceIndex` needs to know about one definition.

    Attributes:
        syntax_hash: The hash of the canonical syntax.
        references: The uses of indexed definitions, in source order.
        imported_modules: The modules that its own import statements may execute.
        parameters: The parameter names of a top-level function, which the hash omits.
        has_name: Whether it is a function or a class, and so has a `__name__`.
        is_class: Whether it is a class.
        is_decorated: Whether a decorator may read its name.
        local_function_names: The nested functions and classes that are used as values.
        private_attributes: The private attribute names, in source order.
        assigned_attributes, loaded_attributes: Those that it defines, and those that it reads.
        spelled_attributes: Private names that also occur as a string, a keyword or a field.
        introspected: The functions that it passes to a reader of annotations.
        reads: The details of other definitions that it can observe.
    """

    syntax_hash: str = ""
    references: list[Reference] = field(default_factory=list)
    imported_modules: list[str] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    has_name: bool = False
    is_class: bool = False
    is_decorated: bool = False
    local_function_names: list[str] = field(default_factory=list)
    private_attributes: list[str] = field(default_factory=list)
    assigned_attributes: set[str] = field(default_factory=set)
    loaded_attributes: set[str] = field(default_factory=set)
    spelled_attributes: set[str] = field(default_factory=set)
    introspected: list[Symbol] = field(default_factory=list)
    reads: Detail = Detail.NONE


class Summarizer:
    """Builds one `Summary`.

    Args:
        modules: Resolves names.
        symbol: The definition to summarize.
        logging_module: The module whose functions only display their arguments.
        details: The normally omitted parts of the source that the hash must include.
    """

    def __init__(
        self,
        modules: ModuleTable,
        symbol: Symbol,
        logging_module: str,
        details: Detail = Detail.NONE,
    ) -> None:
        module = modules.get_module(symbol.module)
        assert module
        self._modules, self._module, self._symbol = modules, module, symbol
        self._logging_module, self._details = logging_module, details
        self._summary = Summary()
        self._tokens: list[str] = []
        self._scope: Scope | None = None
        self._function_depth = 0
        self._local_numbers: dict[tuple[Scope, str], int] = {}
        self._local_functions: set[str] = set()
        self._exception_names: set[str] = set()
        self._written_names: set[ast.Name] = set()
        self._reads_local_names = False
        self._reads_global_at_import = False

    def summarize_definition(self) -> Summary:
        """Summarize every statement that binds the symbol."""
        if self._symbol.name == WHOLE_MODULE:
            self._emit_module()
        elif self._symbol.name in self._module.statements:
            for statement in self._module.statements[self._symbol.name]:
                self._reads_global_at_import = False
                self._emit(statement)
                if self._reads_global_at_import:
                    barrier_count = bisect.bisect_left(self._module.barrier_lines, statement.lineno)
                    self._tokens.append(f"after {barrier_count}")
        else:
            self._tokens.append(f"undefined {self._symbol.name}")
            self._emit_target(self._modules.resolve_global(self._symbol.module, "__getattr__"))
        return self._finish_summary()

    def summarize_statement(self, statement: ast.stmt) -> Summary:
        """Summarize `statement` as if it were at the top level of the symbol's module."""
        self._emit(statement)
        return self._finish_summary()

    def _finish_summary(self) -> Summary:
        if self._reads_local_names:
            self._tokens += [name for _, name in self._local_numbers]
        text = "\0".join(self._tokens)
        self._summary.syntax_hash = hashlib.sha256(text.encode()).hexdigest()
        return self._summary

    def summarize_import_time_calls(self) -> Summary:
        """Summarize only the decorators, base classes and assigned values of the symbol."""
        for statement in self._module.statements[self._symbol.name]:
            if not isinstance(statement, DEFINITIONS):
                self._emit(getattr(statement, "value", None))
                continue
            for decorator in statement.decorator_list:
                self._emit(ast.Call(decorator))
            for base in getattr(statement, "bases", ()):
                if self._has_subclass_hook(self._resolve(base)):
                    self._mark_written(base)
                    self._emit(ast.Call(base))
        return self._summary

    # Syntax

    def _emit(self, node: Any) -> None:
        if isinstance(node, list):
            self._tokens.append("[")
            for item in node:
                self._emit(item)
            self._tokens.append("]")
        elif isinstance(node, ast.AST):
            _EMITTERS.get(type(node), Summarizer._emit_fields)(self, node)
        else:
            self._tokens.append(ascii(node))

    def _emit_fields(self, node: ast.AST, omit: Sequence[str] = ()) -> None:
        """Omit empty fields, so that a field added by a new Python version changes no hash."""
        self._tokens.append(repr(type(node)))
        for name in node._fields:
            value = getattr(node, name, None)
            if value not in (None, []) and name not in _IGNORED_FIELDS and name not in omit:
                self._tokens.append(name)
                self._emit(value)
        self._tokens.append(")")

    def _emit_nothing(self, node: ast.AST) -> None:
        pass

    def _emit_constant(self, node: ast.Constant) -> None:
        self._tokens.append(f"={node.value!a}")
        if isinstance(node.value, str) and node.value.startswith("_"):
            self._summary.spelled_attributes.add(node.value)

    def _emit_expression_statement(self, node: ast.Expr) -> None:
        if is_docstring(node):
            if Detail.DOCSTRINGS in self._details:
                self._emit_fields(node)
        elif isinstance(node.value, ast.Call) and self._is_logging_call(node.value):
            for argument in [*node.value.args, *node.value.keywords]:
                self._emit_side_effects(argument, is_raised=False)
        else:
            self._emit_fields(node)

    def _emit_annotated_assignment(self, node: ast.AnnAssign) -> None:
        """In a class the annotation declares a field, which Pydantic or the codec converts."""
        if self._scope and self._scope.is_class and isinstance(node.target, ast.Name):
            self._summary.spelled_attributes.add(node.target.id)
            self._emit_fields(node, omit=["annotation"])
            self._emit_annotation(node.annotation)
        elif node.value:
            self._emit(ast.Assign([node.target], node.value))

    def _emit_annotation(self, annotation: ast.expr | None) -> None:
        self._emit(annotation)
        for node in ast.walk(annotation) if annotation else ():
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                with suppress(SyntaxError):  # a `Literal` string, and not a forward reference
                    self._emit(ast.parse(node.value, mode="eval").body)

    def _emit_subscript(self, node: ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Load):
            self._mark_written(node)
        self._emit_fields(node)

    def _emit_named_pattern(self, node: ast.MatchAs | ast.MatchStar | ast.MatchMapping) -> None:
        self._emit_fields(node, omit=["name", "rest"])
        if name := node.rest if isinstance(node, ast.MatchMapping) else node.name:
            self._emit(ast.Name(name, ast.Store()))

    def _emit_class_pattern(self, node: ast.MatchClass) -> None:
        self._summary.spelled_attributes.update(node.kwd_attrs)
        self._emit_fields(node)

    # Scopes

    @contextmanager
    def _enter_scope(self, nodes: Iterable[ast.AST]) -> Iterator[Scope]:
        scope = self._scope = build_scope(nodes, self._module.package, self._scope)
        yield scope
        self._scope = scope.parent

    def _emit_function(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> None:
        arguments = node.args
        named = [parameter.arg for parameter in [*arguments.args, *arguments.kwonlyargs]]
        groups = [arguments.posonlyargs, arguments.args, arguments.kwonlyargs]
        groups += [
            [variadic] if variadic else [] for variadic in (arguments.vararg, arguments.kwarg)
        ]
        parameters = [parameter for group in groups for parameter in group]
        self._tokens.append(repr(type(node)))
        self._emit([list(map(len, groups)), arguments.defaults, arguments.kw_defaults])

        is_lambda = isinstance(node, ast.Lambda)
        if not isinstance(node, ast.Lambda):
            is_decorated = self._emit_header(node)
            if is_decorated or Detail.ANNOTATIONS in self._details:
                for annotation in [
                    *(parameter.annotation for parameter in parameters),
                    node.returns,
                ]:
                    self._emit_annotation(annotation)
        is_method = self._scope is not None and self._scope.is_class
        if self._scope is None and not is_lambda and self._is_only_statement(node):
            self._summary.parameters = named
        elif is_method or len(parameters) > 1:  # a caller may tell them apart by keyword
            self._emit(named)

        body: list[Any] = [node.body] if isinstance(node, ast.Lambda) else node.body
        self._function_depth += 1
        with self._enter_scope(body) as scope:
            for parameter in parameters:
                scope.variables.add(parameter.arg)
                self._emit_local(scope, parameter.arg)
            self._emit(body)
        self._function_depth -= 1

    def _emit_class(self, node: ast.ClassDef) -> None:
        self._tokens.append("ClassDef")
        self._emit_header(node)
        self._emit([node.bases, node.keywords])
        if self._scope is None:
            self._summary.is_class = True
        with self._enter_scope(node.body) as scope:
            scope.is_class = True
            self._emit(node.body)

    def _emit_header(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
        """Emit the name and decorators. Return whether a decorator may inspect the definition."""
        self._emit(ast.Name(node.name, ast.Store()))
        self._emit(node.decorator_list)
        decorators = [getattr(decorator, "func", decorator) for decorator in node.decorator_list]
        is_decorated = not _TRANSPARENT_DECORATORS.issuperset(map(self._resolve, decorators))
        if self._scope is None:
            self._summary.has_name = True
            self._summary.is_decorated |= is_decorated
            if not node.name.startswith("_"):  # a library may put it in a result, as a label
                self._tokens.append(node.name)
        elif not self._scope.is_class:
            self._local_functions.add(node.name)
            if is_decorated or isinstance(node, ast.ClassDef):
                self._summary.local_function_names.append(node.name)
        return is_decorated

    def _is_only_statement(self, node: ast.AST) -> bool:
        return self._module.statements.get(self._symbol.name) == [node]

    def _emit_comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
    ) -> None:
        first, *others = node.generators
        self._emit(first.iter)  # evaluated in the enclosing scope
        with self._enter_scope(generator.target for generator in node.generators):
            self._emit_fields(first, omit=["iter"])
            self._emit(others)
            self._emit_fields(node, omit=["generators"])

    def _emit_import(self, node: ast.Import | ast.ImportFrom) -> None:
        """Emit only bindings whose order matters. Each use of an alias emits its target."""
        self._summary.imported_modules += list_imported_modules(node, self._module.package)
        for name, imported in list_import_bindings(node, self._module.package):
            if self._scope and self._scope.is_import_alias(name):
                continue
            if name == WHOLE_MODULE and self._symbol.name != IMPORT_EFFECTS:
                name, imported = self._symbol.name, Import(imported.module, self._symbol.name)
            if self._scope or self._symbol.name in (name, IMPORT_EFFECTS):
                self._emit(ast.Name(name, ast.Store()))
                self._emit_target(self._modules.resolve_import(imported))

    def _emit_module(self) -> None:
        for name in self._module.list_names():
            self._tokens.append(name)
            self._emit_target(self._modules.resolve_global(self._symbol.module, name))
        self._emit_modules(self._modules.list_submodules(self._symbol.module))

    def _emit_modules(self, names: Iterable[str]) -> None:
        for name in names:
            self._tokens.append(name)
            self._emit_target(self._modules.resolve_import(Import(name)))

    # Names

    def _find_scope(self, name: str) -> Scope | None:
        return self._scope.find_binding_scope(name) if self._scope else None

    def _resolve(self, node: ast.expr) -> Target | None:
        """Return the definition, module or library object that `node` names, if there is one."""
        if isinstance(node, ast.Name):
            scope = self._find_scope(node.id)
            if scope is None:
                return self._modules.resolve_global(self._symbol.module, node.id)
            if scope.is_import_alias(node.id):
                return self._modules.resolve_import(scope.imports[node.id][0])
        elif isinstance(node, ast.Attribute):
            owner = self._resolve(node.value)
            if isinstance(owner, str):
                return f"{owner}.{node.attr}"
            if owner and owner.name == WHOLE_MODULE:
                return self._modules.resolve_import(Import(owner.module, node.attr))
        return None

    def _emit_name(
        self, node: ast.Name | ast.Attribute, keywords: tuple[str, ...] | None = None
    ) -> None:
        """Emit a variable or an attribute. `keywords` are those of a call of `node`."""
        is_load = isinstance(node.ctx, ast.Load)
        if not is_load and (isinstance(node, ast.Attribute) or self._function_depth):
            self._mark_written(node)
        if isinstance(node, ast.Attribute):
            self._note_reflection(node)

        if (target := self._resolve(node)) is not None:
            is_write = _find_root_name(node) in self._written_names
            self._emit_target(target, keywords if is_load else (), is_write)
            if is_load and not self._function_depth and isinstance(target, Symbol):
                self._reads_global_at_import = True
        elif isinstance(node, ast.Attribute):
            self._tokens.append("Attribute")
            self._emit_attribute_owner(node)
            self._emit_attribute_name(node.attr, is_load)
        elif (scope := self._find_scope(node.id)) and scope.is_class:
            self._emit_attribute_name(node.id, is_load)
            if is_load and node.id in self._module.list_names():  # as in `limit = limit`
                self._emit_target(self._modules.resolve_global(self._symbol.module, node.id))
        elif scope:
            self._emit_local(scope, node.id)
            if is_load and node.id in self._exception_names:
                self._summary.reads |= Detail.MESSAGES
            if is_load and keywords is None and node.id in self._local_functions:
                self._summary.local_function_names.append(node.id)

    def _emit_attribute_owner(self, node: ast.Attribute) -> None:
        """An attribute of a caught exception, such as `error.errno`, is not its message."""
        may_be_message = node.attr in _MESSAGE_ATTRIBUTES or node.attr.startswith("__")
        if isinstance(node.value, ast.Name) and not may_be_message:
            with self._ignore_exception_reads():
                self._emit(node.value)
        else:
            self._emit(node.value)

    def _emit_local(self, scope: Scope, name: str) -> None:
        number = self._local_numbers.setdefault((scope, name), len(self._local_numbers))
        self._tokens.append(f"local {number}")

    def _emit_attribute_name(self, name: str, is_load: bool) -> None:
        if not _PRIVATE_ATTRIBUTE.fullmatch(name):
            self._tokens.append(f".{name}")
            return
        self._tokens.append("private attribute")
        self._summary.private_attributes.append(name)
        if is_load:
            self._summary.loaded_attributes.add(name)
        else:
            self._summary.assigned_attributes.add(name)

    def _emit_target(
        self, target: Target, keywords: tuple[str, ...] | None = None, is_write: bool = False
    ) -> None:
        if isinstance(target, Symbol):
            self._tokens.append("reference")
            self._summary.references.append(Reference(target, keywords, is_write))
            return
        self._tokens.append(f"library {target}")
        if target in ("locals", "eval", "exec"):
            self._reads_local_names = True
        if target in ("globals", "eval", "exec", "sys.modules"):
            self._emit_target(Symbol(self._symbol.module, WHOLE_MODULE))

    def _mark_written(self, node: ast.expr) -> None:
        if name := _find_root_name(node):
            self._written_names.add(name)

    def _note_reflection(self, node: ast.Attribute) -> None:
        match node:
            case ast.Attribute(attr="__doc__"):
                self._summary.reads |= Detail.DOCSTRINGS
            case ast.Attribute(attr="__dict__"):
                self._summary.reads |= Detail.ATTRIBUTE_NAMES
            case ast.Attribute(attr="__annotations__"):
                self._note_introspection([node.value])
            case ast.Attribute(
                ast.Call(ast.Name("type")) | ast.Attribute(attr="__class__") | ast.Name("cls"),
                "__name__" | "__qualname__",
            ):
                self._summary.reads |= Detail.CLASS_NAMES
            case ast.Attribute(attr="__name__" | "__qualname__"):
                self._summary.reads |= Detail.FUNCTION_NAMES

    def _note_introspection(self, nodes: Iterable[ast.expr]) -> None:
        targets = map(self._resolve, nodes)
        self._summary.introspected += [target for target in targets if isinstance(target, Symbol)]

    def _has_subclass_hook(self, target: Target | None) -> bool:
        if not isinstance(target, Symbol) or not (
            module := self._modules.get_module(target.module)
        ):
            return False
        return any(
            isinstance(member, ast.FunctionDef) and member.name == "__init_subclass__"
            for statement in module.statements.get(target.name, ())
            for member in getattr(statement, "body", ())
        )

    # Calls

    def _emit_call(self, node: ast.Call, *, is_raised: bool = False) -> None:
        self._tokens.append("Call")
        self._note_mutation(node)
        keywords = tuple(keyword.arg or "**" for keyword in node.keywords)
        self._summary.spelled_attributes.update(keywords)
        if isinstance(node.func, ast.Name | ast.Attribute):
            self._emit_name(node.func, None if "**" in keywords else keywords)
        else:
            self._emit(node.func)

        has_message = is_raised or self._is_logging_call(node)
        self._emit(keywords)
        for argument in [*node.args, *(keyword.value for keyword in node.keywords)]:
            self._tokens.append(",")
            if has_message and is_text(argument):
                self._emit_side_effects(argument, is_raised=is_raised)
            else:
                self._emit(argument)
        self._emit_names_read_by_library(node)
        self._tokens.append(")")

    def _note_mutation(self, node: ast.Call) -> None:
        """At import time, any call may change the state of its receiver or first argument."""
        is_import_time = not self._function_depth
        if isinstance(node.func, ast.Attribute):
            is_method = self._resolve(node.func) is None
            if is_method and (is_import_time or node.func.attr in _MUTATING_METHODS):
                self._mark_written(node.func)
        elif is_import_time and node.args and self._resolve(node.func) == "next":
            self._mark_written(node.args[0])

    def _emit_names_read_by_library(self, node: ast.Call) -> None:
        """Emit the names and modules that a builtin or a library looks up by string."""
        match node:
            case ast.Call(ast.Attribute(attr="query" | "eval"), [expression, *_]):  # pandas
                for name in re.findall(r"@([^\W\d]\w*)", ast.unparse(expression)):
                    self._emit(ast.Name(name))
            case ast.Call(ast.Attribute(attr="agg" | "aggregate"), [ast.List(functions), *_]):
                self._emit([item.id for item in functions if isinstance(item, ast.Name)])

        match self._resolve(node.func), node.args:
            case "vars", []:
                self._reads_local_names = True
            case "vars" | "dir", _:
                self._summary.reads |= Detail.ATTRIBUTE_NAMES
            case "getattr", [_, ast.JoinedStr([ast.Constant(str(prefix)), *_]), *_]:
                if prefix.startswith("_"):
                    self._summary.reads |= Detail.ATTRIBUTE_NAMES
            case "importlib.import_module", [ast.Constant(str(name))]:
                self._emit_modules([name])
            case "importlib.import_module" | "__import__", _:
                top_level_package = self._module.package.partition(".")[0]
                self._emit_modules(self._modules.list_submodules(top_level_package))
            case str(path), arguments if path.startswith(_ANNOTATION_READERS):
                self._note_introspection(arguments)

    # Messages

    def _is_logging_call(self, node: ast.Call) -> bool:
        target = self._resolve(node.func)
        return isinstance(target, Symbol) and target.module == self._logging_module

    def _emit_side_effects(self, message: ast.AST, *, is_raised: bool) -> None:
        if is_raised and Detail.MESSAGES in self._details:
            self._emit(message)
            return

        def is_builtin(name: str) -> bool:
            return self._resolve(ast.Name(name)) == name

        with self._ignore_exception_reads():
            for effect in find_side_effects(message, is_builtin, is_raised=is_raised):
                self._emit(effect)

    def _emit_raise(self, node: ast.Raise) -> None:
        self._tokens.append("Raise")
        with self._ignore_exception_reads():
            if isinstance(node.exc, ast.Call):
                self._emit_call(node.exc, is_raised=True)
            else:
                self._emit(node.exc)
            self._emit(node.cause)

    def _emit_assert(self, node: ast.Assert) -> None:
        self._emit_fields(node, omit=["msg"])
        if node.msg:
            self._emit_side_effects(node.msg, is_raised=True)

    def _emit_handler(self, node: ast.ExceptHandler) -> None:
        outer_names = self._exception_names
        if node.name:
            self._emit(ast.Name(node.name, ast.Store()))
            self._exception_names = {*outer_names, node.name}
        self._emit_fields(node, omit=["name"])
        self._exception_names = outer_names

    @contextmanager
    def _ignore_exception_reads(self) -> Iterator[None]:
        """Within the block, a use of a caught exception does not turn its message into a value."""
        names, self._exception_names = self._exception_names, set()
        yield
        self._exception_names = names


def _find_root_name(node: ast.expr) -> ast.Name | None:
    """Return the node `a` of an expression such as `a.b[c].d`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node if isinstance(node, ast.Name) else None


_EMITTERS: dict[type[ast.AST], Callable[[Summarizer, Any], None]] = {
    ast.AnnAssign: Summarizer._emit_annotated_assignment,
    ast.Assert: Summarizer._emit_assert,
    ast.AsyncFunctionDef: Summarizer._emit_function,
    ast.Attribute: Summarizer._emit_name,
    ast.Call: Summarizer._emit_call,
    ast.ClassDef: Summarizer._emit_class,
    ast.Constant: Summarizer._emit_constant,
    ast.DictComp: Summarizer._emit_comprehension,
    ast.ExceptHandler: Summarizer._emit_handler,
    ast.Expr: Summarizer._emit_expression_statement,
    ast.FunctionDef: Summarizer._emit_function,
    ast.GeneratorExp: Summarizer._emit_comprehension,
    ast.Global: Summarizer._emit_nothing,
    ast.Import: Summarizer._emit_import,
    ast.ImportFrom: Summarizer._emit_import,
    ast.Lambda: Summarizer._emit_function,
    ast.ListComp: Summarizer._emit_comprehension,
    ast.MatchAs: Summarizer._emit_named_pattern,
    ast.MatchClass: Summarizer._emit_class_pattern,
    ast.MatchMapping: Summarizer._emit_named_pattern,
    ast.MatchStar: Summarizer._emit_named_pattern,
    ast.Name: Summarizer._emit_name,
    ast.Nonlocal: Summarizer._emit_nothing,
    ast.Pass: Summarizer._emit_nothing,
    ast.Raise: Summarizer._emit_raise,
    ast.SetComp: Summarizer._emit_comprehension,
    ast.Subscript: Summarizer._emit_subscript,
}
