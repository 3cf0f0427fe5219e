"""The bad rows, in the terminal, on the page and as CSV."""

import csv
import io
from pathlib import Path

import pytest

from surefoot._cli import main
from surefoot._incidents import IncidentStore
from surefoot._records import Row
from tests.data.runs import shown


def note(*rows, **options):
    store = IncidentStore("incidents", **options)
    store.note_rows(0, rows)


def printed_rows(capsys):
    assert main(["show", "incidents", "--csv"]) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_the_terminal_and_the_page_give_the_items_of_a_stream(capsys):
    note(Row(dataset="Stream (a stream)", stream_position=21, id="u21"))
    assert main(["show", "incidents"]) == main(["report", "incidents"]) == 0
    for text in (capsys.readouterr().out, Path("report.html").read_text()):
        for part in ("item 21, once", "u21", "Stream (a stream)"):
            assert part in text


def test_the_csv_has_every_row_of_each_dataset_and_the_worst_first(capsys):
    note(*(Row(dataset=name, index=n) for name in "ab" for n in range(100)))
    note(Row(dataset="b", index=7, base_index=70, id=-3, preview='text="a, b"'))
    first, *others = printed_rows(capsys)
    assert list(first.values()) == ["b", "7", "-3", "2", 'text="a, b"', "70", "", ""]
    assert len(others) == 199


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+1", "-1+1", "@SUM(A1)", "  =1+1", "\uff1d1+1")),
        ("\t=1+1", r"\t=1+1"),
        ("\r=1+1", r"\r=1+1"),
        ('a"\n=1+1\x00\x1b\u2028\udc80', r'a"\n=1+1\x00\x1b\u2028\udc80'),
    ],
    ids=ascii,
)
def test_text_stays_text_in_a_spreadsheet(text, cell, capsys):
    note(Row(dataset=text, index=0, id=text, preview=text))
    (row,) = printed_rows(capsys)
    assert row["dataset"] == row["id"] == row["contents"] == cell


@pytest.mark.parametrize(("text", "start"), [("size", b"dataset,"), ("größe", b"\xef\xbb\xbfdataset,")])
def test_a_file_is_marked_as_utf_8_if_excel_needs_that(text, start, capsys):
    note(Row(index=0, preview=text))
    assert main(["show", "incidents", "--csv", "out/rows.csv"]) == 0
    assert capsys.readouterr().out == "Wrote out/rows.csv: 1 bad row.\n"
    stored = Path("out/rows.csv").read_bytes()
    assert stored.startswith(start)
    assert text.encode() in stored
    assert main(["show", "incidents", "--csv", "out"]) == 2
    assert "Cannot write out: " in capsys.readouterr().err


def test_private_rows_are_listed_without_id_or_text():
    note(Row(index=4, id="Ada", preview="name='Ada'"), save_batch=False)
    assert shown()["bad_rows"] == [{"index": 4, "failures": 1}]


@pytest.mark.parametrize("ending", [b"\r\n\r\n", b"\r"])
def test_a_list_of_rows_that_an_editor_has_saved_is_read_whole(ending):
    note(Row(index=4))
    path, expected = Path("incidents/bad-rows.jsonl"), shown()
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().strip().replace(b"\n", ending))
    assert shown() == expected
