"""Rewrites a method, so that it calls the drop-ins for PyTorch's norms, and shows each norm what reads its result.

    h = self.norm(x)            h = apply(self.norm, x)
    h = self.act(h)      →      h = apply(self.act, h)
    y = self.conv(h) + h        h = force(h)
                                y = self.conv(h) + h

A result stays deferred only while it goes from one call straight into the next, so nothing else can see it.
"""

import ast
import functools
from typing import Any, NamedTuple

from . import _drop_in, _fusion
from ._source import child_called, compiled, mentions, resolved, tree_of

_QUIET = (ast.Name, ast.Attribute, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp)
_INDEXING = (ast.Subscript, ast.Slice, ast.Tuple)
_HARMLESS = ("shape", "size", "ndim", "dim", "device")


class Rewritten(NamedTuple):
    function: Any
    start: Any  # the same, but it may return a Deferred
    has_norm: bool  # whether it calls one of PyTorch's functions
    links: frozenset[
        tuple[str, Any]
    ]  # each child whose result goes straight on, with the next child's name or the function


@functools.cache
def rewritten(function: Any, norms: frozenset[str]) -> Rewritten | None:
    """`norms` names the children whose calls may be deferred. None if nothing would change."""
    names = {*function.__code__.co_names}
    if not names & (norms | _drop_in.NAMES) or tree_of(function) is None:
        return None
    whole, start = _Rewriter(function, norms, False), _Rewriter(function, norms, True)
    if not whole.has_norm and not whole.links:
        return None
    return Rewritten(whole.function, start.function, whole.has_norm, frozenset(whole.links))


class _Pending(NamedTuple):
    variable: str
    sources: frozenset[str]  # the children that may have given it


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name("_norma_fusion", ast.Load()), name, ast.Load()), [*args], [])


def _drop_in_named(name: str) -> ast.expr:
    return ast.Attribute(ast.Name("_norma_drop_in", ast.Load()), name, ast.Load())


def _modulation(node: ast.expr) -> list[ast.expr]:
    """The y, scale and shift of `y * (1 + scale) + shift`, or nothing."""
    match node:
        case ast.BinOp(ast.BinOp(y, ast.Mult(), ast.BinOp(ast.Constant(one), ast.Add(), scale)), ast.Add(), shift):
            is_plain = type(one) is int and one == 1 and _is_quiet(scale, _INDEXING) and _is_quiet(shift, _INDEXING)
            return [y, scale, shift] if is_plain else []
    return []


def _is_quiet(node: ast.expr, also: tuple[type, ...] = ()) -> bool:
    """Whether it only reads names."""
    return all(isinstance(inner, _QUIET + also) for inner in ast.walk(node) if isinstance(inner, ast.expr))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, original: Any, norms: frozenset[str], may_return_deferred: bool) -> None:
        tree = tree_of(original)
        assert tree is not None
        self.tree, self.original, self.norms = tree, original, norms
        self.has_norm, self.links = False, set[tuple[str, Any]]()
        tree.body = self._closed_block(tree.body, may_return_deferred)
        self.function = compiled(tree, original, _norma_fusion=_fusion, _norma_drop_in=_drop_in)

    def _closed_block(self, statements: list[ast.stmt], may_return_deferred: bool = False) -> list[ast.stmt]:
        block, pending = self._block(statements, None, may_return_deferred)
        return block + self._forced(pending, statements[-1:])

    def _forced(self, pending: _Pending | None, beside: list[ast.stmt]) -> list[ast.stmt]:
        if pending is None:
            return []
        value = _call("force", ast.Name(pending.variable, ast.Load()))
        return [ast.copy_location(ast.Assign([ast.Name(pending.variable, ast.Store())], value), beside[0])]

    def _block(
        self, statements: list[ast.stmt], pending: _Pending | None, may_return_deferred: bool
    ) -> tuple[list[ast.stmt], _Pending | None]:
        block: list[ast.stmt] = []
        for statement in statements:
            if pending is not None and not self._carries(statement, pending.variable):
                block, pending = block + self._forced(pending, [statement]), None
            block.append(statement)
            match statement:
                case ast.If():
                    pending = self._branches(statement, pending, may_return_deferred)
                case ast.Assign([ast.Name(target)], value) if self._is_local(target):
                    statement.value, sources = self._chain(value, pending)
                    pending = None if sources is None else _Pending(target, sources)
                case ast.Return(ast.expr() as value):
                    value, sources = self._chain(value, pending)
                    statement.value, pending = value if may_return_deferred else self._whole(value, sources), None
                case ast.For() | ast.While() | ast.With():
                    body, statement.body = statement.body, []
                    self.generic_visit(statement)
                    statement.body = self._closed_block(body)
                case _:
                    self.generic_visit(statement)
        return block, pending

    def _branches(self, node: ast.If, pending: _Pending | None, may_return_deferred: bool) -> _Pending | None:
        node.test = self.visit(node.test)
        node.body, first = self._block(node.body, pending, may_return_deferred)
        node.orelse, second = self._block(node.orelse, pending, may_return_deferred)
        ends = [end for end in (first, second) if end is not None]
        if len({end.variable for end in ends}) == 1 and all(
            self._has_value(ends[0].variable, b, pending) for b in (node.body, node.orelse)
        ):
            return _Pending(ends[0].variable, ends[0].sources | ends[-1].sources)
        node.body += self._forced(first, [node])
        node.orelse += self._forced(second, [node])
        return None

    def _has_value(self, variable: str, block: list[ast.stmt], before: _Pending | None) -> bool:
        """Whether the variable is sure to be bound after this branch, so that `force` can read it."""
        if any(isinstance(node, ast.Delete) for node in ast.walk(self.tree)):
            return False
        match block[-1:]:
            case [ast.If(_, body, orelse)] if all(self._has_value(variable, b, None) for b in (body, orelse)):
                return True
            case [ast.Assign([ast.Name(target)])] if target == variable:
                return True
        return variable in (before and before.variable, *(argument.arg for argument in self.tree.args.args))

    def _is_local(self, name: str) -> bool:
        code = self.original.__code__
        return name in code.co_varnames and name not in code.co_cellvars

    def _carries(self, statement: ast.stmt, variable: str) -> bool:
        """Whether the variable may still be deferred when the statement starts."""
        match statement:
            case ast.If(test):
                return _is_quiet(test) and not mentions(test, variable)
            case ast.Assign([ast.Name(target)], value) if target == variable:
                pass
            case ast.Return(ast.expr() as value):
                pass
            case _:
                return False
        innermost = value
        while operands := self._operands(innermost):
            innermost = operands[0]
        return isinstance(innermost, ast.Name) and innermost.id == variable and mentions(value, variable) == 1

    def _operands(self, node: ast.expr) -> list[ast.expr]:
        """Those of a layer or a modulation, whose first may be deferred."""
        return node.args if isinstance(node, ast.Call) and self._layer(node) is not None else _modulation(node)

    def _layer(self, call: ast.Call) -> Any:
        """The name of the child, or the activation, that takes the first argument, if the others only read names."""
        if not call.args or not all(map(_is_quiet, [*call.args[1:], *(keyword.value for keyword in call.keywords)])):
            return None
        function = resolved(call.func, self.original)
        is_activation = any(function is known for known in _fusion.ACTIVATIONS)
        return (
            function if is_activation and not isinstance(call.args[0], ast.Starred) else child_called(call, self.tree)
        )

    def _chain(self, node: ast.expr, pending: _Pending | None) -> tuple[ast.expr, frozenset[str] | None]:
        """The new expression. If it may be deferred, also the children that may have given it."""
        if isinstance(node, ast.Name) and pending is not None:
            return node, pending.sources
        if operands := _modulation(node):
            first, sources = self._chain(operands[0], pending)
            self.links.update((source, _drop_in.modulated) for source in sources or ())
            return ast.copy_location(ast.Call(_drop_in_named("modulated"), [first, *operands[1:]], []), node), None
        if not isinstance(node, ast.Call):
            return self.visit(node), None
        if (name := _drop_in.name_for(resolved(node.func, self.original))) is not None:
            self.generic_visit(node)
            self.has_norm = True
            node.args.insert(0, _drop_in_named(name))
            node.func = _call("Deferred").func
            return node, frozenset([""])
        if (layer := self._layer(node)) is None:
            self.generic_visit(node)
            return node, None
        node.args[0], sources = self._chain(node.args[0], pending)
        if sources is None and layer not in self.norms:
            return node, None
        self.links.update((source, layer) for source in sources or ())
        node.func, node.args = _call("apply").func, [node.func, *node.args]
        return node, frozenset([layer] if isinstance(layer, str) else [])

    def _whole(self, node: ast.expr, sources: frozenset[str] | None) -> ast.expr:
        match node:
            case ast.Call(ast.Attribute(ast.Name("_norma_fusion"), "Deferred"), [function, *args], keywords):
                return ast.copy_location(ast.Call(function, args, keywords), node)
        return node if sources is None else ast.copy_location(_call("force", node), node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        return self._whole(*self._chain(node, None))

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        return self._chain(node, None)[0] if _modulation(node) else self.generic_visit(node)

    def _leave(self, node: ast.AST) -> ast.AST:
        return node  # its names may be others

    visit_FunctionDef = visit_Lambda = visit_ClassDef = _leave


@functools.cache
def readers_in(forward: Any) -> tuple[str, ...]:
    """The children to which a `forward` gives its input, one for each call. Empty if it has another use for it."""
    tree = tree_of(forward)
    if tree is None or len(tree.args.args) < 2 or (name := tree.args.args[1].arg) in forward.__code__.co_cellvars:
        return ()
    readers: list[str | None] = []

    def scan(node: ast.AST) -> None:
        match node:
            case ast.Attribute(ast.Name(), attribute) if attribute in _HARMLESS:
                pass
            case ast.Call(_, [ast.Name(argument)], []) if argument == name:
                readers.append(child_called(node, tree))
            case ast.Name() | ast.For() | ast.While() | ast.ListComp() | ast.SetComp() | ast.DictComp():
                readers.extend([None] * mentions(node, name))
            case _:
                for inner in ast.iter_child_nodes(node):
                    scan(inner)

    def rebinds(statements: list[ast.stmt]) -> bool:
        for statement in statements:
            match statement:
                case ast.If(test, body, orelse):
                    scan(test)
                    if all([rebinds(body), rebinds(orelse)]):
                        return True
                case ast.Assign([ast.Name(target)], value) if target == name:
                    scan(value)
                    return True
                case _:
                    scan(statement)
        return False

    rebinds(tree.body)
    return () if None in readers else tuple(filter(None, readers))
