"""Puts the start-up file at the root of site-packages, which pyproject.toml has no way to ask for."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithStartupFile(build_py):
    def run(self) -> None:
        super().run()
        # An editable install discards build_lib, and packs what lies in install_lib.
        target = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(target)
        self.copy_file("vggzoo.pth", target)


setup(cmdclass={"build_py": BuildWithStartupFile})
