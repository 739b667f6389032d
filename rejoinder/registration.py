"""Registers the environments as soon as Gymnasium is imported, whether before this package or after it.

Importing it here would take a tenth of a second, as long as all the rest of `rejoinder --help`, and Gymnasium
no longer reads entry points.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def register_environments() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_use_one_thread)
    if "gymnasium" in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Watcher())


def _use_one_thread() -> None:
    """Gymnasium's async vector environments fork. A forked process inherits OpenMP's record of its threads
    but not the threads, and would wait for them for ever. PyTorch's data loaders do the same as this."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _register() -> None:
    import gymnasium

    for env in ("token", "dialogue"):
        gymnasium.register(
            f"rejoinder/{env.title()}-v0", "rejoinder.jobs.environments:make", kwargs={"env": env}
        )


class _Watcher:
    """An import finder that leaves the finding to the others."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "gymnasium":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            # A search may only be asking whether it is installed, so the watch ends when it is run.
            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
