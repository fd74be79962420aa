import csv

from tests.platform.comparison.simulated import SPECIAL_CHARACTER_NAMES


def test_csv_preserves_numbers_and_escapes_formulas(report):
    result, _, file = report
    with file.open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream, quoting=csv.QUOTE_NONNUMERIC))
    assert [row["ap"] for row in rows] == [entry.metrics["ap"] for entry in result.entries]
    assert [row["low"] for row in rows] == ["", *(pair.low for pair in result.pairs[:3])]
    assert [rows[0][f"class/{name}"] for name in SPECIAL_CHARACTER_NAMES] == [
        result.entries[0].per_class[name] for name in SPECIAL_CHARACTER_NAMES
    ]
    assert {row["setting/frozen_stages"] for row in rows} == {-1, 0, 1, 2}
    escaped = {name.replace("=1+1", "'=1+1") for name in SPECIAL_CHARACTER_NAMES}
    assert {row["name"] for row in rows} == {row["setting/backbone"] for row in rows} == escaped
