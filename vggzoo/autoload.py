"""Registers the plugins with timm as soon as timm is imported, since timm itself discovers no entry points.

This runs at every start of Python, so it imports nothing until then.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def register_with_timm() -> None:
    """Register now if timm is here, and otherwise when it comes."""
    if "timm" in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _TimmWatcher())


def _register() -> None:
    from vggzoo.registry import register

    register()


class _TimmWatcher:
    """A meta-path finder that lets the others find timm, and adds one step to the end of its import."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "timm":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _TimmWatcher))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: "ModuleType") -> None:
                execute(module)
                if module.__name__ == "timm":  # a zip file's modules share one loader
                    _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
