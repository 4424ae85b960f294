import re
import time
from functools import partial

from benchmarks.race import OURS, Heats
from benchmarks.tables import perceptual_tables, tables
from tests.examples import ROOT


def test_the_docs_tables_are_those_of_the_result_files():
    for page, printed in tables().items():
        for table in printed:
            assert table in (ROOT / "docs" / page).read_text(encoding="utf-8")


def test_an_inexact_peer_is_listed_but_neither_counts_nor_stops_an_exact_one():
    seconds = {"slow": 0.2, "exact": 0.05, "rough": 0.001, OURS: 0.001}
    heats = Heats({name: partial(time.sleep, one) for name, one in seconds.items()})
    result = heats.run(rounds=2, per=1, inexact=["rough"])
    assert result["rounds"] == {"slow": 1, "exact": 2, "rough": 2, OURS: 2}

    result |= {"title": "LPIPS", "errors": {OURS: 0}, "cosines": {}, "inexact": ["rough"], "machine": {"gpu": None}}
    assert re.findall(r"ms \((\w+)\)", perceptual_tables({"row": result})[0]) == ["exact", "rough"]
