"""Digests of users' code, by which a resumed run notices that a reward, a partner or a policy has changed."""

import ast
import dis
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from rejoinder.runtime.files import digest

_LIBRARIES = (Path(sysconfig.get_path("stdlib")), Path(__file__).parent.parent)
_first_seen: dict[int, tuple[object, str]] = {}


def file_fingerprint(plugin: Any) -> str | None:
    """Of the file that defines `plugin`, and of the user's own modules that it imports, however deep."""
    module = plugin if isinstance(plugin, ModuleType) else sys.modules.get(getattr(plugin, "__module__", ""))
    if not (file := getattr(module, "__file__", None)) or not Path(file).is_file():
        return None
    files = [(Path(file), getattr(module, "__package__", None))]
    for path, package in files:
        files += [found for found in dict.fromkeys(_imported(path, package)) if found not in files]
    return digest("".join(path.read_bytes().hex() for path, _ in files))


def _is_users(file: str | None) -> bool:
    """Code that was typed at a prompt has no file, and is the user's too."""
    path = Path(file or "")
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (installed or any(map(path.is_relative_to, _LIBRARIES)) or str(file).startswith("<frozen"))


def _imported(path: Path, package: str | None) -> Iterator[tuple[Path, str | None]]:
    for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (node.module or "")
            names = [base, *(base + "." * bool(node.module) + alias.name for alias in node.names)]
        else:
            continue
        for name in names:
            # Looking inside a package imports it, so libraries are ruled out first.
            with suppress(ImportError, ValueError, AttributeError):
                top = find_spec((name := resolve_name(name, package)).partition(".")[0])
                if top and _is_users(top.origin) and (spec := find_spec(name)) and spec.has_location:
                    yield Path(str(spec.origin)), spec.parent


def value_fingerprint(value: Any) -> str:
    """Of a function or object itself: its code, and the values and functions that the code refers to. The
    rest of its script may change freely, and so may what it counts or caches while it runs."""
    return digest(_outline(value, []))


def _outline(value: Any, above: list[int]) -> Any:
    if value is None or isinstance(value, str | bytes | int | float | np.generic | Path):
        return repr(value)
    if id(value) in above or len(above) > 16:
        return None
    inner = partial(_outline, above=[*above, id(value)])
    if isinstance(value, list | set | dict | np.ndarray):
        if id(value) not in _first_seen:
            whole = value.tobytes() if isinstance(value, np.ndarray) else value
            items = tuple(value.items()) if isinstance(value, dict) else whole
            _first_seen[id(value)] = value, digest(inner(_immutable(items)))
        return _first_seen[id(value)][1]
    match value:
        case tuple():
            return list(map(inner, value))
        case frozenset():
            return sorted(digest(inner(item)) for item in value)
        case re.Pattern():
            return inner((value.pattern, value.flags))
        case ModuleType():
            own = getattr(value, "__file__", None) and _is_users(value.__file__)
            return file_fingerprint(value) if own else value.__name__
        case partial():
            return inner((value.func, value.args, tuple(value.keywords.items())))
        case MethodType():
            return inner((value.__func__, value.__self__))
        case CodeType():
            return inner((value.co_code, value.co_consts, value.co_names))
        case FunctionType() if _is_users(value.__code__.co_filename):
            return inner((value.__code__, value.__defaults__, value.__kwdefaults__, *_referred_to(value)))
        case type() if _is_users_class(value):
            members = [item for item in vars(value).items() if item[0] == "__call__" or item[0][:2] != "__"]
            return inner((*members, vars(value).get("__init__"), *value.__bases__))
        case property():
            return inner(value.fget)
    if _is_users_class(type(value)) or type(value).__module__.startswith("rejoinder.rewards."):
        methods = [
            m for kind in type(value).__mro__ for m in vars(kind).values() if isinstance(m, FunctionType)
        ]
        changing = {name for m in methods if "init__" not in m.__name__ for name in _assigned(m.__code__)}
        kept = (item for item in getattr(value, "__dict__", {}).items() if item[0] not in changing)
        return inner((type(value), *kept))
    return inner((getattr(value, "__qualname__", type(value).__name__), getattr(value, "__wrapped__", None)))


def _immutable(value: Any) -> Any:
    return frozenset(value) if isinstance(value, set) else tuple(value) if isinstance(value, list) else value


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and _is_users(file))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _assigned(code: CodeType) -> set[str]:
    kinds = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
    return {step.argval for step in _instructions(code) if step.opname in kinds}


def _referred_to(function: FunctionType) -> list[Any]:
    code, cells = function.__code__, function.__closure__ or ()
    names = {step.argval for step in _instructions(code) if step.opname == "LOAD_GLOBAL"}
    values = {name: function.__globals__.get(name) for name in names}
    for name, cell in zip(code.co_freevars, cells, strict=True):
        with suppress(ValueError):  # not yet assigned
            values[name] = cell.cell_contents
    return [values[name] for name in sorted(values.keys() - _assigned(code))]
