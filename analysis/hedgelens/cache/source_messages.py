"""Separates the text of a log or error message from the side effects of building it."""

import ast
from collections.abc import Callable

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_CONDITIONALS = (ast.IfExp, ast.BoolOp, ast.Compare, ast.Lambda, *_COMPREHENSIONS)
_PURE_BUILTINS = {"abs", "ascii", "float", "format", "int", "len", "repr", "round", "str", "type"}
_PURE_METHODS = {"format", "items", "keys", "lower", "replace", "strip", "tolist", "values"}
# These exhaust an iterator that they are given, and have no other effect.
_CONSUMING_BUILTINS = {"dict", "list", "map", "max", "min", "set", "sorted", "sum", "tuple"}
_CONSUMING_METHODS = {"join"}


def is_text(node: ast.expr) -> bool:
    """Return whether the syntax of `node` shows that it is a string."""
    match node:
        case ast.Constant(str()) | ast.JoinedStr():
            return True
        case ast.BinOp(left, ast.Add() | ast.Mod(), right):
            return is_text(left) or is_text(right)
        case ast.IfExp(_, body, orelse):
            return is_text(body) and is_text(orelse)
        case ast.Call(ast.Attribute(receiver, "join" | "format")):
            return is_text(receiver)
    return False


def find_side_effects(
    node: ast.AST, is_builtin: Callable[[str], bool], *, is_raised: bool
) -> list[ast.AST]:
    """Return the subexpressions of the message `node` that may have a side effect.

    Args:
        node: The message expression.
        is_builtin: Tells whether a name refers to the builtin of that name.
        is_raised: Whether the message is an exception's. The statements after a `raise` do not
            run, so exhausting an iterator then does not count as a side effect.
    """
    match node:
        case ast.NamedExpr() | ast.Yield() | ast.YieldFrom() | ast.Await():
            return [node]
        case ast.Call(ast.Name(name)):
            is_pure = name in _PURE_BUILTINS or (is_raised and name in _CONSUMING_BUILTINS)
            if not (is_pure and is_builtin(name)):
                return [node]
        case ast.Call(ast.Attribute(attr=name)):
            if not (name in _PURE_METHODS or (is_raised and name in _CONSUMING_METHODS)):
                return [node]
        case ast.Call():
            return [node]
        case _ if not is_raised and isinstance(node, (ast.Starred, *_COMPREHENSIONS)):
            return [node]
    effects = [
        effect
        for child in ast.iter_child_nodes(node)
        for effect in find_side_effects(child, is_builtin, is_raised=is_raised)
    ]
    if effects and isinstance(node, _CONDITIONALS):
        return [node]
    return effects
