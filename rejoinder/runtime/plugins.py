"""Importing a user's code, named as file.py:name or module:name, and reporting what it raises."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rejoinder.errors import RejoinderError, unknown
from rejoinder.runtime.files import digest

FAULTS = (Exception, SystemExit)
"""What a user's code can raise. Left alone, its `sys.exit(0)` would make a job look finished."""


def describe(error: BaseException) -> str:
    """The error with the file and line that raised it, in place of a traceback."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    known = trace and not isinstance(error, SyntaxError)
    place = f" ({trace.tb_frame.f_code.co_filename}, line {trace.tb_lineno})" if trace and known else ""
    return f"{type(error).__name__}: {error}{place}"


def load_object(name: str) -> Any:
    """Imports file.py:object or module:object. Only ever called on a name that the user has just given."""
    where, _, attribute = name.rpartition(":")
    try:
        module = _import_file(Path(where).expanduser()) if where.endswith(".py") else _import_module(where)
    except RejoinderError:
        raise
    except FAULTS as error:
        raise RejoinderError(f"Cannot import {where}: {describe(error)}") from error
    if not hasattr(module, attribute):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise unknown(f"name in {where}", attribute, names)
    return getattr(module, attribute)


def _import_module(name: str) -> ModuleType:
    # As under `python -m`, a module in the current folder can be named; last, so that it shadows nothing.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise RejoinderError(f"There is no file {path}.")
    name = f"rejoinder_plugin_{digest([str(path.resolve()), path.read_bytes().hex()])}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.path.append(str(path.resolve().parent))
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
