"""`vggzoo models`"""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from vggzoo.cli.terminal import say


def models(as_json: Annotated[bool, Option("--json", help="Print one JSON list.")] = False) -> None:
    """List the nets and their weights, with origin and licence."""
    from vggzoo.registry import zoo

    nets = [(spec, zoo().weights_of(name)) for name, spec in zoo().nets.items()]
    if as_json:
        print(json.dumps([asdict(spec) | {"weights": list(map(asdict, offered))} for spec, offered in nets]))
        return
    for spec, offered in nets:
        say(f"{spec.name:<18}{spec.description}")
        for weights in offered:
            say(f"  .{weights.tag:<15}{weights.origin}. Licence: {weights.licence}.")
        if not offered:
            say(f"{'':<18}No weights.")
