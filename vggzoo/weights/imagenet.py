"""ImageNet's thousand classes, as timm lists them. A copy is kept, since importing timm takes seconds."""

import json
from contextlib import suppress
from functools import cache

from vggzoo.errors import RunError
from vggzoo.files import write_text
from vggzoo.machine import cache_folder


@cache
def imagenet_classes() -> dict[str, str]:
    """Each synset with its words, in the order of a net's outputs."""
    folder = cache_folder()
    with suppress(OSError, ValueError):
        if folder:
            return json.loads((folder / "imagenet.json").read_bytes())

    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    classes = {synset: info.label_name_to_description(synset) for synset in info.label_names()}
    with suppress(OSError, RunError):
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            write_text(folder / "imagenet.json", json.dumps(classes))
    return classes
