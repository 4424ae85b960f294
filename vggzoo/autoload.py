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
    if sys.modules.get("timm"):
        _register()
    else:
        sys.meta_path.insert(0, _TimmWatcher())


def _register() -> None:
    try:
        from vggzoo.models.registry import register

        register()
    except Exception as error:  # timm must import for those who never asked for us
        import warnings

        warnings.warn(f"vggzoo could not add its nets to timm: {error!r}. Reinstall or uninstall it.", stacklevel=1)


class _TimmWatcher:
    """A meta-path finder that lets the others find timm, and adds one step to the end of its import."""

    asking = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "timm" or self.asking:
            return None
        from importlib.util import find_spec

        self.asking = True
        try:
            spec = find_spec(name)
        finally:
            self.asking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: "ModuleType") -> None:
                execute(module)
                if module.__name__ == "timm":  # a zip file's modules share one loader
                    _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
