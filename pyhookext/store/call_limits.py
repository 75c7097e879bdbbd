"""How often one pass can call a layer at most, read from the source of the `forward` methods.

Watching passes cannot tell: the next batch may take another branch, or go round a loop again. This
follows the ways from `self` to the layer, and gives up wherever it loses sight of it.
"""

import ast
import functools
import inspect
import textwrap
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from torch import nn

from pyhookext.hooks.selection import Named
from pyhookext.wrappers import unwrap

# The local names that lead to the layer, each with the real object. Nothing else is tracked.
_Names: TypeAlias = dict[str, Any]
# A loop's counter, in a round in which it picks an item that does not lead to the layer.
_OTHER_INDEX = object()
# Kept among the names, under what no variable can be called.
_CODE, _OWNER = "<code>", "<owner>"
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential, list, tuple, dict)
# These look at a layer without calling it. The last is Transformers' attention function.
_ONLY_LOOKING = ("len", "isinstance", "hasattr", "getattr", "type", "super", "attention_interface")
_GIVING_ITEMS = ("children", "values", "named_children", "items")
# The other methods of nn.Module call a layer, or return one.
_GIVING_TENSORS = ("parameters", "named_parameters", "buffers", "named_buffers")
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class _NoLimitError(Exception):
    pass


def call_limit(named: Named, name: str) -> int | None:
    """None if the source sets no limit that can be seen."""
    try:
        return _Reader(named, named[name]).calling(named[""])
    except Exception:
        # Also for recursion, for code without source, and for objects that cannot be inspected.
        return None


@functools.lru_cache(maxsize=256)
def _definition(code: types.CodeType) -> ast.FunctionDef:
    found = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    if not isinstance(found, ast.FunctionDef) or found.name != code.co_name:
        raise _NoLimitError
    return found


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | nn.ModuleDict):
        return value.values()
    if isinstance(value, _CONTAINERS):
        return value
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, types.FunctionType):
        return inspect.getclosurevars(value).nonlocals.values()
    return ()


def _called_name(node: ast.Call) -> str:
    return getattr(node.func, "id", None) or getattr(node.func, "attr", "")


def _only_in_training(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_only_in_training, test.values))
    return isinstance(test, ast.Attribute) and test.attr == "training"


class _Reader:
    """Its methods return a number of calls of the layer."""

    def __init__(self, named: Named, layer: nn.Module) -> None:
        self._layer, self._holders = layer, {id(layer)}
        for name in [name for name, module in named.items() if module is layer]:
            above = name
            while above:
                above = above.rpartition(".")[0]
                self._holders.add(id(named[above]))

    def calling(self, value: Any) -> int:
        if isinstance(value, nn.Module):
            module = unwrap(value)
            if module is not self._layer:
                return self._method(module.forward, module)
            if _calls_itself(module):
                raise _NoLimitError
            return 1
        if not isinstance(value, types.MethodType):
            raise _NoLimitError
        if getattr(nn.Module, value.__name__, None) is not value.__func__:
            return self._method(value, value.__self__)
        if value.__name__ not in _GIVING_TENSORS:
            raise _NoLimitError
        return 0

    def _method(self, method: Any, owner: object) -> int:
        code = getattr(inspect.unwrap(method), "__code__", None)
        if code is None or not code.co_argcount or code.co_flags & inspect.CO_GENERATOR:
            raise _NoLimitError
        names = {code.co_varnames[0]: owner, _CODE: code, _OWNER: owner}
        return self._all(_definition(code).body, names)

    def _holds(self, value: Any, depth: int = 3) -> bool:
        if isinstance(value, nn.Module):
            return id(unwrap(value)) in self._holders
        return depth > 0 and any(self._holds(each, depth - 1) for each in _contents(value))

    def _value(self, node: ast.AST, names: _Names) -> Any:
        """What `node` stands for, if that leads to the layer."""
        value = None
        if isinstance(node, ast.Name):
            value = names.get(node.id)
        elif isinstance(node, ast.Attribute) and _is_super(node.value):
            value = _inherited(names[_CODE], names[_OWNER], node.attr)
        elif isinstance(node, ast.Attribute):
            value = self._attribute(self._value(node.value, names), node.attr)
        elif isinstance(node, ast.Subscript):
            value = self._item(self._value(node.value, names), node.slice, names)
        elif isinstance(node, ast.Call) and _called_name(node) == "getattr" and node.args[1:]:
            owner, name = self._value(node.args[0], names), node.args[1]
            if owner is not None and not isinstance(name, ast.Constant):
                raise _NoLimitError
            value = self._attribute(owner, getattr(name, "value", ""))
        return value if self._holds(value) else None

    def _attribute(self, owner: Any, name: str) -> Any:
        if owner is None:
            return None
        declared = getattr(type(owner), name, None)
        if isinstance(declared, property):
            # It is read as source, so that none of the user's code runs.
            return types.MethodType(declared.fget, owner) if declared.fget else None
        value = getattr(owner, name, None)
        if isinstance(value, types.BuiltinMethodType) and value.__self__ is owner:
            raise _NoLimitError
        return value

    def _item(self, container: Any, index: ast.expr, names: _Names) -> Any:
        if container is None or isinstance(index, ast.Slice):
            return container
        if not isinstance(container, _CONTAINERS):
            raise _NoLimitError
        if isinstance(index, ast.Name) and names.get(index.id) is _OTHER_INDEX:
            return None
        try:
            return container[ast.literal_eval(index)]
        except (ValueError, TypeError, LookupError):
            items = [each for each in _contents(container) if self._holds(each)]
        if len(items) != 1:
            raise _NoLimitError
        return items[0]

    def _all(self, nodes: Sequence[ast.AST], names: _Names) -> int:
        calls = 0
        for place, node in enumerate(nodes):
            if (
                isinstance(node, ast.Assign)
                and (value := self._value(node.value, names)) is not None
            ):
                names = {**names, _alias(node, nodes[place + 1 :], names[_CODE]): value}
            else:
                calls += self._calls(node, names)
        return calls

    def _never(self, nodes: Sequence[ast.AST], names: _Names) -> int:
        """For code that may run any number of times."""
        if self._all(nodes, names):
            raise _NoLimitError
        return 0

    def _looking(self, node: ast.AST, names: _Names) -> int:
        """For a place where a layer may be named without being handed on."""
        value = self._value(node, names)
        harmless = value is not None and not isinstance(value, types.MethodType)
        return 0 if harmless else self._calls(node, names)

    def _calls(self, node: ast.AST, names: _Names) -> int:
        if (value := self._value(node, names)) is not None:
            # It is stored or passed on, and anyone may call it.
            if not isinstance(value, types.MethodType) or self.calling(value):
                raise _NoLimitError
            return 0
        inside = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Call):
            return self._call(node, names)
        if isinstance(node, ast.Attribute | ast.Subscript | ast.Compare | ast.FormattedValue):
            return sum(self._looking(each, names) for each in inside)
        if isinstance(node, ast.If | ast.IfExp):
            ways = [node.orelse] if _only_in_training(node.test) else [node.body, node.orelse]
            taken = (self._all(way if isinstance(way, list) else [way], names) for way in ways)
            return self._looking(node.test, names) + max(taken)
        if isinstance(node, ast.For):
            calls = self._loop(node.target, node.iter, node.body, names)
            return calls + self._all(node.orelse, names)
        if isinstance(node, _COMPREHENSIONS) and len(node.generators) == 1:
            loop = node.generators[0]
            return self._loop(loop.target, loop.iter, [*inside[:-1], *loop.ifs], dict(names))
        if isinstance(node, (ast.While, ast.Lambda, ast.FunctionDef, *_COMPREHENSIONS)):
            return self._never(inside, names)
        return self._all(inside, names)

    def _call(self, node: ast.Call, names: _Names) -> int:
        callee, arguments = node.func, [*node.args, *node.keywords]
        if isinstance(callee, ast.Name) and callee.id in _ONLY_LOOKING:
            return sum(self._looking(each, names) for each in arguments)
        if _called_name(node) == "checkpoint" and node.args:
            callee, arguments = node.args[0], arguments[1:]
        value = self._value(callee, names)
        calls = self._calls(callee, names) if value is None else self.calling(value)
        return calls + self._all(arguments, names)

    def _loop(self, target: ast.expr, source: ast.expr, body: list[Any], names: _Names) -> int:
        """Most rounds must not reach the layer. Those in which the loop's variables do, count."""
        usual: _Names = {each.id: None for each in ast.walk(target) if isinstance(each, ast.Name)}
        special: list[_Names] = []
        calls = 0
        for variable, part in _unzipped(target, source):
            is_call = isinstance(part, ast.Call)
            if part is None or (isinstance(part, ast.Call) and _called_name(part) == "range"):
                if isinstance(variable, ast.Name) and not _uses(variable.id, ast.Store, body):
                    usual[variable.id] = _OTHER_INDEX
                    special.append({variable.id: None})
                calls += 0 if part is None else self._calls(part, names)
            elif (items := self._items(part, names)) is None:
                calls += self._calls(part, names)
            else:
                paired = is_call and isinstance(variable, ast.Tuple)
                name = variable.elts[-1] if paired else variable  # type: ignore[attr-defined]
                if not isinstance(name, ast.Name):
                    raise _NoLimitError
                special += [{name.id: each} for each in items if self._holds(each)]
        self._never(body, {**names, **usual})
        calls += sum(self._all(body, {**names, **usual, **each}) for each in special)
        # The variables outlive the loop.
        for each in special:
            names.update(each)
        return calls

    def _items(self, source: ast.expr, names: _Names) -> Iterable[Any] | None:
        """What a loop over `source` gets, if that leads to the layer."""
        if isinstance(source, ast.Call) and _called_name(source) in _GIVING_ITEMS:
            owner = self._value(getattr(source.func, "value", source.func), names)
            if isinstance(owner, nn.Module) and not isinstance(owner, _CONTAINERS):
                return owner.children()
        else:
            owner = self._value(source, names)
        return _contents(owner) if isinstance(owner, _CONTAINERS) else None


def _unzipped(target: ast.expr, source: ast.expr) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    """Each variable of a loop with what it runs over, which is None for `enumerate`'s counter."""
    name = getattr(getattr(source, "func", None), "id", None)
    arguments: list[Any] = getattr(source, "args", [])
    variables: list[ast.expr] = getattr(target, "elts", [])
    if name in ("reversed", "list", "tuple") and arguments:
        yield from _unzipped(target, arguments[0])
    elif name == "enumerate" and arguments and len(variables) == 2:
        yield variables[0], None
        yield from _unzipped(variables[1], arguments[0])
    elif name == "zip" and len(arguments) == len(variables):
        for variable, argument in zip(variables, arguments, strict=True):
            yield from _unzipped(variable, argument)
    else:
        yield target, source


def _alias(assignment: ast.Assign, following: Sequence[ast.AST], code: types.CodeType) -> str:
    """The assigned name, if nothing reads it but the statements that follow in the same block."""
    name: str = getattr(assignment.targets[0], "id", "")
    reads = _uses(name, ast.Load, [_definition(code)])
    if not name or assignment.targets[1:] or reads > _uses(name, ast.Load, following):
        raise _NoLimitError
    return name


def _uses(name: str, kind: type[ast.expr_context], trees: Sequence[ast.AST]) -> int:
    found = (each for tree in trees for each in ast.walk(tree) if isinstance(each, ast.Name))
    return sum(each.id == name and isinstance(each.ctx, kind) for each in found)


def _calls_itself(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    if code is None or not code.co_argcount:
        return False
    calls = (each for each in ast.walk(_definition(code)) if isinstance(each, ast.Call))
    return any(getattr(each.func, "id", None) == code.co_varnames[0] for each in calls)


def _is_super(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and _called_name(node) == "super"


def _inherited(code: types.CodeType, owner: object, name: str) -> Any:
    """`super().name`, in the method that has `code`."""
    for kind in type(owner).__mro__:
        if getattr(inspect.unwrap(vars(kind).get(code.co_name, len)), "__code__", None) is code:
            return getattr(super(kind, owner), name, None)
    raise _NoLimitError
