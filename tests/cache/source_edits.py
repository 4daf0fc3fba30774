"""Automatic edits of Python source: renames that preserve behaviour, and mutations."""

import ast
import builtins
import copy

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
OPERATOR_SWAPS = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult, ast.And: ast.Or},
    **{ast.Or: ast.And, ast.Lt: ast.LtE, ast.Gt: ast.GtE, ast.Eq: ast.NotEq, ast.In: ast.NotIn},
}


def write_modules(directory, sources):
    for name, source in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source, encoding="utf-8")


def rename_identifiers(source, random):
    """Rename the local variables, private top-level names and import aliases of one module."""
    tree = ast.parse(source)
    parameters = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    class_members = {
        name
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
        for name in _list_bound_names(node.body)
    }
    global_names = _list_bound_names(tree.body)
    aliases = [node for node in ast.walk(tree) if isinstance(node, ast.alias)]
    imported_names = {alias.asname or alias.name.partition(".")[0] for alias in aliases}

    for statement in tree.body:
        if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
            names = _list_assigned_names(statement) - parameters - class_members - global_names
            # A nested function's name may be read through `__name__`.
            names -= {node.name for node in ast.walk(statement) if isinstance(node, FUNCTIONS)}
            _apply_renames(statement, names - imported_names - set(dir(builtins)), "v", random)
    private_names = {name for name in global_names if name[0] == "_" and name[:2] != "__"}
    _apply_renames(tree, private_names - parameters - class_members, "_p", random)
    used_names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    local_aliases = {alias.asname for alias in aliases} & used_names
    _apply_renames(tree, local_aliases - parameters - class_members, "a", random)
    return ast.unparse(tree)


def _list_assigned_names(tree):
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return {node.id for node in nodes if isinstance(node.ctx, ast.Store)}


def _list_bound_names(statements):
    names = set()
    for statement in statements:
        if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
            names.add(statement.name)
        else:
            names |= _list_assigned_names(statement)
    return names


def _apply_renames(tree, names, prefix, random):
    renames = {name: f"{prefix}{random.getrandbits(48):x}" for name in sorted(names)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Nonlocal | ast.Global):
            node.names = [renames.get(name, name) for name in node.names]
        for field in ["asname"] if isinstance(node, ast.alias) else ["id", "name", "rest"]:
            if isinstance(name := getattr(node, field, None), str) and name in renames:
                setattr(node, field, renames[name])


def list_mutations(nodes, names):
    """Yield `(node, field, value)` for edits of `nodes`. A variable may become any of `names`."""
    for node in nodes:
        match node:
            case ast.Constant(bool(value)):
                yield node, "value", not value
            case ast.Constant(int(value) | float(value)):
                yield node, "value", value + 1
            case ast.Constant(str(value)):
                yield node, "value", value + "x"
            case ast.BinOp(op=op) | ast.BoolOp(op=op) | ast.AugAssign(op=op):
                if type(op) in OPERATOR_SWAPS:
                    yield node, "op", OPERATOR_SWAPS[type(op)]()
            case ast.Compare(ops=[op]) if type(op) in OPERATOR_SWAPS:
                yield node, "ops", [OPERATOR_SWAPS[type(op)]()]
            case ast.Name(name, ast.Load()):
                yield from ((node, "id", other) for other in names if other != name)
            case ast.Call(args=[first, second, *rest]) if ast.dump(first) != ast.dump(second):
                yield node, "args", [second, first, *rest]
            case ast.If(test) | ast.IfExp(test):
                yield node, "test", ast.UnaryOp(ast.Not(), test)


def list_structural_mutations(tree):
    """Yield mutations that delete a statement, or swap two statements or two parameters."""
    for node in ast.walk(tree):
        if isinstance(node, ast.arguments) and len(node.args) > 1:
            yield node, "args", node.args[::-1]
        body = getattr(node, "body", None)
        for index in range(len(body)) if isinstance(body, list) else ():
            yield node, "body", [*body[:index], ast.Pass(), *body[index + 1 :]]
            if index:
                swapped = copy.copy(body)
                swapped[index - 1], swapped[index] = body[index], body[index - 1]
                yield node, "body", swapped


def unparse_with_mutation(tree, mutation):
    node, field, value = mutation
    original = getattr(node, field)
    setattr(node, field, value)
    source = ast.unparse(tree)
    setattr(node, field, original)
    return source
