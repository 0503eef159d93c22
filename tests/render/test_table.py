import csv
from pathlib import Path

from lightning_fax._render.charts import Dot
from lightning_fax._render.table import Entry, Table
from tests.render.reading import Read

HEADER = ["Name", "Recall"]


def read(markup):
    Path("table.html").write_text(markup, "utf-8")
    return Read("table.html")


def parsed(text):
    assert text.startswith("\ufeff")
    return list(csv.reader(text[1:].splitlines(keepends=True)))


def test_every_writer_prints_the_same_entries():
    table = Table(HEADER, [["cat", 0.5], [Entry("zebra", "aside"), -1]])
    expected = [HEADER, ["cat", "0.5"], ["zebra", "-1"]]
    header, _, *rows = table.text().splitlines()
    assert [line.split() for line in (header, *rows)] == expected
    assert read(table.html()).rows[""] == expected
    assert parsed(table.csv()) == expected


def test_text_stays_text_in_every_place_and_format():
    text = "=<i>\x1b[2J\n"
    table = Table([text, text], [[text, Entry(text, remark=text)]])
    assert table.text().count(r"=<i>\x1b[2J\n") == 4
    page = read(table.html())
    assert "i" not in dict(page.elements)
    assert page.text[""].count(r"=<i>\x1b[2J\n") == 5
    assert parsed(table.csv()) == [[f"'{text}"] * 2] * 2


def test_only_a_page_shows_the_decoration():
    table = Table(HEADER, [["cat", Entry("0.5", remark="too few", dot=Dot(0.5, (0.2, 0.8)))]])
    assert read(table.html()).rows[""][1] == ["cat", "0.5 too few", ""]
    assert read(table.html(decorated=False)).rows[""] == [HEADER, ["cat", "0.5"]]
    assert "too few" not in table.text() + table.csv()
