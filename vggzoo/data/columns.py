"""What the columns of a list mean."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class ListOptions:
    """How to read a list, where it does not show that itself. A column named "none" means that there is none."""

    images: str | os.PathLike[str] | None = None
    """The folder that the list's paths start from."""
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None


NO_OPTIONS = ListOptions()
