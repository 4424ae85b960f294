from benchmarks.tables import tables
from tests.examples import ROOT


def test_the_docs_tables_are_those_of_the_result_files():
    for page, printed in tables().items():
        for table in printed:
            assert table in (ROOT / "docs" / page).read_text(encoding="utf-8")
