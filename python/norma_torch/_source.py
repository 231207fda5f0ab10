"""A method as a syntax tree, and back."""

import ast
import copy
import dis
import functools
import inspect
import types
from typing import Any

_JUMPS, _PADDING = {*dis.hasjrel, *dis.hasjabs}, ("PUSH_NULL", "EXTENDED_ARG", "NOP", "COPY_FREE_VARS")


def tree_of(function: Any) -> ast.FunctionDef | None:
    """A tree that the caller may change. None if there is no source, or if it is no longer the function's."""
    return copy.deepcopy(_parsed(function)) if isinstance(function, types.FunctionType) else None


@functools.cache
def _parsed(function: types.FunctionType) -> ast.FunctionDef | None:
    try:
        lines, first = inspect.getsourcelines(function.__code__)
        block: Any = ast.parse("\n" * (first - 2) + "if True:\n" + "".join(lines)).body[0]
        tree = block.body[0]
        if not isinstance(tree, ast.FunctionDef):
            return None
        return tree if _instructions(compiled(tree, function).__code__) == _instructions(function.__code__) else None
    except (OSError, SyntaxError):
        return None


def compiled(tree: ast.FunctionDef, like: Any, **names: Any) -> types.FunctionType:
    """The tree as a function with the globals, closure and defaults of `like`. It also sees the given names."""
    cells = dict(zip(like.__code__.co_freevars, like.__closure__ or (), strict=True))
    cells |= {name: types.CellType(value) for name, value in names.items()}
    module: Any = ast.parse(f"def outer({', '.join(cells)}): pass")
    module.body[0].body = [tree]
    outer = _inner_code(compile(ast.fix_missing_locations(module), like.__code__.co_filename, "exec"), "outer")
    code = _inner_code(outer, tree.name)
    closure = tuple(cells[name] for name in code.co_freevars)
    function = types.FunctionType(code, like.__globals__, like.__name__, like.__defaults__, closure)
    function.__kwdefaults__ = like.__kwdefaults__
    functools.update_wrapper(function, like)
    del function.__wrapped__  # type: ignore[attr-defined]
    return function


def _inner_code(code: types.CodeType, name: str) -> types.CodeType:
    return next(inner for inner in code.co_consts if isinstance(inner, types.CodeType) and inner.co_name == name)


def _instructions(code: types.CodeType) -> list[Any]:
    """All but what depends on the file around it: Python calls `F.relu` in another way if it sees F being imported."""
    return [
        (
            step.opname.replace("LOAD_METHOD", "LOAD_ATTR"),
            None
            if step.opcode in _JUMPS
            else _instructions(step.argval)
            if inspect.iscode(step.argval)
            else step.argval,
        )
        for step in dis.get_instructions(code)
        if step.opname not in _PADDING
    ]


def resolved(node: ast.expr, function: Any) -> Any:
    """What a dotted name of the function's globals stands for, or None."""
    if isinstance(node, ast.Attribute):
        owner = resolved(node.value, function)
        return vars(owner).get(node.attr) if inspect.ismodule(owner) else None
    code = function.__code__
    is_global = isinstance(node, ast.Name) and node.id not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    return function.__globals__.get(node.id) if is_global else None  # type: ignore[attr-defined]


def child_called(node: ast.AST, tree: ast.FunctionDef) -> str | None:
    """The `name` of a call `self.name(x, ...)`."""
    match node, tree.args.posonlyargs + tree.args.args:
        case ast.Call(ast.Attribute(ast.Name(owner), name), [first, *_]), [ast.arg(self), *_]:
            return name if owner == self and not isinstance(first, ast.Starred) else None
    return None


def mentions(node: ast.AST, name: str | None) -> int:
    return sum(isinstance(inner, ast.Name) and inner.id == name for inner in ast.walk(node))
