"""`vggzoo models`"""

import json
from dataclasses import asdict
from importlib import import_module
from typing import Annotated

from typer import Option

from vggzoo.cli.terminal import say


def models(as_json: Annotated[bool, Option("--json", help="Print one JSON list.")] = False) -> None:
    """List the nets and their weights, with origin and licence."""
    from vggzoo.registry import BUILT_IN, zoo

    if any(zoo().plugin_of(spec) != BUILT_IN.name for spec in zoo().nets.values()):
        import_module("timm")  # slow, but only timm can tell whether an outside net's name is free
    nets = [(spec, zoo().plugin_of(spec), zoo().weights_of(name)) for name, spec in zoo().nets.items()]
    if as_json:
        records = [
            asdict(spec) | {"plugin": plugin, "weights": [{"name": each.name} | asdict(each) for each in offered]}
            for spec, plugin, offered in nets
        ]
        print(json.dumps(records, default=str))
        return
    for spec, plugin, offered in nets:
        say(f"{spec.name:<18} {spec.description}" + ("" if plugin == BUILT_IN.name else f" [plugin {plugin}]"))
        for weights in offered:
            say(f"  .{weights.tag:<15} {weights.origin}. Licence: {weights.licence}.")
        if not offered:
            say(f"{'':<18} No weights.")
