"""The examples in the README and the docs."""

import re
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parent.parent


def examples(page, language):
    """The code blocks of a page in one language, each after as many empty lines as keep its line numbers."""
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = re.finditer(rf"^ *```{language}\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + dedent(block[1]) for block in blocks]
