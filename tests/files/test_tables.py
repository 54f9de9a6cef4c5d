import gzip
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ergode as eg

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::UnicodeWarning")

CLEAN = "date,state,size,n\n2020-01-22,Zoë,0.5,1\n2020-01-23,NA,1234.25,2\n2020-02-01,01,-0.125,3\n"
EUROPEAN = "date;state;size;n\n22.01.2020;Zoë;0,5;1\n23.01.2020;NA;1.234,25;2\n01.02.2020;01;-0,125;3\n"
EXPECTED = {
    "date": list(pd.to_datetime(["2020-01-22", "2020-01-23", "2020-02-01"])),
    "state": ["Zoë", "NA", "01"],
    "size": [0.5, 1234.25, -0.125],
    "n": [1, 2, 3],
}


@pytest.fixture
def read(tmp_path):
    def read(content, *arguments, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return eg.read_table(path, *arguments, **options).to_dict("list")

    return read


def each_line(change):
    return "".join(change(line) + "\n" for line in CLEAN.splitlines())


FORMS = {
    "clean": CLEAN,
    "european": EUROPEAN.encode("cp1252"),
    **{
        name: CLEAN.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    "excel's unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r").rstrip(),
    "bars": CLEAN.replace(",", "|"),
    "quoted and spaced": each_line(lambda line: ", ".join(f'"{cell}"' for cell in line.split(","))),
    "stray spaces": CLEAN.replace(",", " ,\xa0"),
    "empty columns": each_line(lambda line: f",{line},,"),
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,,\n"),
    "title": "Sizes, by day\n\n" + CLEAN,
    "title right above": "Sizes,,,\n" + CLEAN,
    "details": "Site,North\nYear,2020\n\n" + CLEAN,
    "comments": "# made by a, b, c, d\nExported:,2021-01-01\n" + CLEAN + "# end\n",
    "groups above": "When,,How much,\n" + CLEAN,
    "footnotes": CLEAN + "\nAll sizes are rough\nand some are guessed\n",
    "separator line": "sep=;\n" + EUROPEAN,
    "thousands": CLEAN.replace("1234.25", '"1,234.25"'),
    "thousands spaces": EUROPEAN.replace("1.234", "1\u202f234"),
    "typography": CLEAN.replace("-0.125", "\u22120.125").replace("Zoë", "Zoe\u0308"),
    "accounts": CLEAN.replace("-0.125", "(0.125)"),
    "percent": CLEAN.replace("0.5", "50%").replace("1234.25", "123425 %").replace("-0.125", "-12.5%"),
    "month first": CLEAN.replace("2020-01-22", "1/22/20")
    .replace("2020-01-23", "1/23/20")
    .replace("2020-02-01", "2/1/20"),
    "month names": CLEAN.replace("2020-01-2", "Jan 2")
    .replace("2020-02-0", "Feb ")
    .replace("Jan 22", "22 Jan 2020")
    .replace("Jan 23", "23 Jan 2020")
    .replace("Feb 1", "1 Feb 2020"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_is_the_same_however_it_was_saved(read, form):
    assert read(FORMS[form]) == EXPECTED


def test_names_match_in_any_case_and_come_back_as_asked(read):
    assert read(CLEAN.replace("size", " SIZE"), ["Size"], index="N") == {"Size": EXPECTED["size"]}
    assert read("a,A\n1,2\n", ["A"]) == {"A": [2]}


def test_compressed_files_and_other_encodings(read):
    assert read(gzip.compress(CLEAN.encode()), name="data.csv.gz") == EXPECTED
    assert read("n,s\n1,дождь\n".encode("cp1251"), encoding="cp1251")["s"] == ["дождь"]


OTHER_SCRIPTS = {
    "cp1251": "дождь",
    "koi8-r": "снег",
    "cp1253": "βροχή",
    "cp1255": "גשם",
    "cp932": "東京",
    "gbk": "晴天",
    "cp949": "맑음",
}


@pytest.mark.parametrize(("encoding", "word"), OTHER_SCRIPTS.items())
def test_another_script_is_read_once_its_code_page_is_named(read, encoding, word):
    content = f"n,s\n1,{word}\n".encode(encoding)
    assert read(content, encoding=encoding) == read(f"n,s\n1,{word}\n") == {"n": [1], "s": [word]}
    with warnings.catch_warnings(action="error"), pytest.raises((UnicodeWarning, ValueError)) as complaint:
        read(content)
    complaint.match("data.csv.*code page with encoding=")


@pytest.mark.parametrize(
    "word", ["Ääne", "þýðing", "“ação”", "€€€€", "Århus", "España", "°C", "«\xa0été…\xa0»"]
)
def test_western_text_is_read_and_announced(read, word):
    with pytest.warns(UnicodeWarning, match="Western European.*encoding="):
        assert read(f"n,s\n1,{word}\n".encode("cp1252"))["s"] == [word.replace("\xa0", " ")]


@pytest.mark.parametrize(
    "values", [[1.5, None, 2.5], [None, 1.5, None, None, 2.5, None], ["a\nb", None, "b", "a"]]
)
def test_the_gaps_that_pandas_writes_in_one_column_keep_their_rows(tmp_path, values):
    (table := pd.DataFrame({"y": values})).to_csv(tmp_path / "data.csv", index=False)
    pd.testing.assert_frame_equal(eg.read_table(tmp_path / "data.csv"), table, check_dtype=False)


def test_a_note_below_one_column_is_left_out(read):
    assert read("y\n1\n2\n\nSource: the gauge\n") == {"y": [1, 2]}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_is_the_same_when_read_in_pieces_on_threads(read, monkeypatch, form):
    monkeypatch.setattr("ergode.files.tables_cells._PIECE_BYTES", 7)
    monkeypatch.setattr("ergode.files.tables_values._FEWEST_CELLS_A_THREAD", 0)
    assert read(FORMS[form]) == EXPECTED
    with pytest.raises(ValueError, match="Row 5 has more cells"):
        read("a,b\n1,x\n2,y\n3,x\n4,y,z\n5,w\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_named_encoding_is_checked_and_its_mark_removed(read, encoding):
    assert read("n,s\n1,é\n".encode("utf-8-sig"), encoding=encoding) == {"n": [1], "s": ["é"]}
    with pytest.raises(ValueError, match="cannot be read as text"):
        read("n,s\n1,é\n".encode("cp1252"), encoding=encoding)


def test_a_table_can_be_edited(tmp_path):
    (tmp_path / "data.csv").write_text(CLEAN, encoding="utf-8")
    table = eg.read_table(tmp_path / "data.csv")
    table.iloc[0] = table.iloc[1]
    assert table.iloc[0].tolist() == [column[1] for column in EXPECTED.values()]


def test_an_accent_far_down_a_file_is_decoded(read):
    for encoding in ("utf-8", "cp1252"):
        assert read(("n,s\n" + "1,a\n" * 100_000 + "2,é\n").encode(encoding))["s"][-1] == "é"


@pytest.mark.parametrize(
    ("usual", "last", "expected"),
    [
        ("1", "2.5", 2.5),
        ("1", "2,5", 2.5),
        ("0,5", "1.200", 1200),
        ("0.5", "1,200", 1200),
        ("1", "NA", np.nan),
    ],
)
def test_a_change_far_down_a_column_is_followed(read, usual, last, expected):
    np.testing.assert_equal(read("n;x\n" + f"1;{usual}\n" * 1500 + f"1;{last}\n")["x"][-1], expected)


def test_workbooks(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "data.XLSX"
    book.active.append(["Read me", "first"])
    sheet = book.create_sheet("Sizes")
    for row in (
        ["A title"],
        [],
        [None, *EXPECTED],
        *([None, *row] for row in zip(*EXPECTED.values(), strict=True)),
    ):
        sheet.append(row)
    book.save(path)
    assert eg.read_table(path, sheet="sizes").to_dict("list") == EXPECTED
    assert eg.read_table(path, list(EXPECTED)).to_dict("list") == EXPECTED
    with pytest.raises(ValueError, match="sheets Sheet, Sizes. Choose one with sheet="):
        eg.read_table(path)


def test_parquet(tmp_path):
    table = pd.DataFrame(EXPECTED | {"kind": pd.Categorical(list("aba")), "code": ["1", "2", "3"]})
    table.to_parquet(tmp_path / "data.parquet")
    assert eg.read_table(tmp_path / "data.parquet").to_dict("list") == table.to_dict("list")


def test_a_last_label_without_its_value_is_no_footnote(read):
    assert read("site,n\nA: x,1\nB: y,2\nA: x,\nSource: us,\n")["site"] == ["A: x", "B: y", "A: x"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("A: x,1\nB: y,2\nC: z,\n", ["A: x", "B: y", "C: z"]),
        ("# 1,1\n# 2,2\n# 3,3\n", ["# 1", "# 2", "# 3"]),
        ("Bern,1\nChur,2\nZug,\n\nNotes\nAll are rough\n", ["Bern", "Chur", "Zug"]),
    ],
)
def test_last_rows_that_are_like_the_others_are_data(read, rows, expected):
    assert read("site,n\n" + rows)["site"] == expected


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        ("a,n\nx,1\ny,2\n\nAll of them are rough\n", "Row 5.*a note"),
        ("a,n\nx,1\ny,2\n\nProvisional\n", "Row 5, 'Provisional', has no values"),
        ("a,n\nx,1\ny,2\n\nKey,\np: provisional,\n", "Row 5, 'Key', has no values"),
        ("2024-03-01,12:30\n\na,n\nx,1\ny,2\n", "above row 3.*Row 1 has numbers"),
        ("latitude,longitude\n52.5,13.4\n\na,n\nx,1\ny,2\n", "above row 4.*Row 2 has numbers"),
        ("Site,North\nYear,2020\nHeight,300\n\na,n\nx,1\ny,2\n", "above row 5.*Row 2 has numbers"),
    ],
)
def test_rows_that_might_be_data_are_not_left_out_in_silence(read, text, notice):
    with pytest.warns(eg.AccuracyWarning, match=notice):
        assert read(text) == {"a": ["x", "y"], "n": [1, 2]}


def test_tables_are_read_from_several_threads_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("ergode.files.tables_cells._PIECE_BYTES", 7)
    (tmp_path / "data.csv").write_text(CLEAN, encoding="utf-8")
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(eg.read_table, [tmp_path / "data.csv"] * 12))
    assert all(table.to_dict("list") == EXPECTED for table in tables)


def test_gaps_and_labels(read):
    text = "x,state\n1,1\nNA,NA\n,2\nn/a,\n"
    np.testing.assert_array_equal(read(text)["x"], [1, np.nan, np.nan, np.nan])
    assert read(text, labels=["state"])["state"][:3] == ["1", "NA", "2"]
    np.testing.assert_array_equal(read(text, labels="state", missing="NA")["state"], [1, np.nan, 2, np.nan])
    assert read("a,b,c,d\n01,1-5,6+,007\n02,1-5,0,\n")["a"] == ["01", "02"]
    assert read("id,x\n12345678901234567890123,1\n12345678901234567890124,2\n")["id"][1].endswith("124")
    assert read("n,x\n9007199254740993,1\n")["n"] == [2**53 + 1]
    assert read("n,state\n1,'=1+1\n")["state"] == ["=1+1"]


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("1,2\n2,3\n", "a.csv", {"1": [1, 2], "2": [2, 3]}),
        ("0,5;0,25\n0,1;0,9\n", "a.csv", {"1": [0.5, 0.1], "2": [0.25, 0.9]}),
        ("n,tags\n1,a;b\n2,c;d\n", "a.csv", {"n": [1, 2], "tags": ["a;b", "c;d"]}),
        ("# Nodes: 3\n 1  2\n2 3\n", "a.txt", {"1": [1, 2], "2": [2, 3]}),
        ("a,b\nb,a\n", "a.csv", {"1": ["a", "b"], "2": ["b", "a"]}),
        ("sky\nlight rain\ndry\n", "a.txt", {"sky": ["light rain", "dry"]}),
        ("My log\nof 2020\n\nsky\nwet\ndry\nwet\n", "a.csv", {"sky": ["wet", "dry", "wet"]}),
        (",sky\n0,wet\n1,dry\n", "a.csv", {"column 1": [0, 1], "sky": ["wet", "dry"]}),
        ("#,sky\n1,#wet\n2,dry\n", "a.csv", {"#": [1, 2], "sky": ["#wet", "dry"]}),
        ('n,note\n1,"a, b\nc"\n2,5" nail\n', "a.csv", {"n": [1, 2], "note": ["a, b\nc", '5" nail']}),
        ("a;b\n1.234;0,5\n", "a.csv", {"a": [1234], "b": [0.5]}),
        ("inf,x\n1,inf\n2,1\n3,2\n", "a.csv", {"inf": [1, 2, 3], "x": [np.inf, 1, 2]}),
        ("a,x\np,-Inf\nq,1\nr,2\n", "a.csv", {"a": list("pqr"), "x": [-np.inf, 1, 2]}),
        ("a;b\n1.234;0.5\n", "a.csv", {"a": [1.234], "b": [0.5]}),
        ("q,x\n1959Q2,1\n", "a.csv", {"q": [pd.Timestamp("1959-04-01")], "x": [1]}),
        ("m,x\n1946-12,1\n", "a.csv", {"m": [pd.Timestamp("1946-12-01")], "x": [1]}),
        ("d,x\n1/13/20 9:05 PM,1\n", "a.csv", {"d": [pd.Timestamp("2020-01-13 21:05")], "x": [1]}),
        ("d,x\n03.02.2020 10:00:07,1\n", "a.csv", {"d": [pd.Timestamp("2020-02-03 10:00:07")], "x": [1]}),
        ("d\nMay 2020\nJune 2020\n", "a.csv", {"d": list(pd.to_datetime(["2020-05", "2020-06"]))}),
        ("d\n1 May 2020\n1 Jun 2020\n", "a.csv", {"d": list(pd.to_datetime(["2020-05", "2020-06"]))}),
        ("d\n31.12.68\n01.01.69\n", "a.csv", {"d": list(pd.to_datetime(["1968-12-31", "1969-01-01"]))}),
        ("d\n31.12.99\n01.01.00\n", "a.csv", {"d": list(pd.to_datetime(["1999-12-31", "2000-01-01"]))}),
        ("d\n31.12.20\n01.01.45\n", "a.csv", {"d": list(pd.to_datetime(["2020-12-31", "2045-01-01"]))}),
        ("d,x\n03-Feb-2020,1\n", "a.csv", {"d": [pd.Timestamp("2020-02-03")], "x": [1]}),
    ],
)
def test_unusual_layouts(read, text, name, expected):
    assert read(text, name=name) == expected


@pytest.mark.parametrize(
    ("text", "cause", "remedy", "value"),
    [
        ("a;n\n1.234;1\n", r"row 2 has '1.234' in the column 'a'.*decimal=", {"decimal": ","}, 1234),
        ('a,n\n"1,234",1\n', "decimals or thousands", {"decimal": ","}, 1.234),
        ("a,n\n01/02/2024,1\n", "day or the month", {"dayfirst": True}, pd.Timestamp("2024-02-01")),
        ("a,n\n01/02/2024,1\n", "day or the month", {"dayfirst": False}, pd.Timestamp("2024-01-02")),
        ("a\n1,5\n2,25\n", "decimal comma", {"separator": ";"}, 1.5),
        ("a\n1,5\n2\n3\n4\n", "Row 2 has more cells", {"separator": ";"}, 1.5),
        ("a,2019\nx,1\ny,2\n", "header or data", {"header": True}, "x"),
        ("a,b\nx,kg\ny,2\nz,3\n", "Row 2.*units", {"header": True}, "x"),
    ],
)
def test_an_ambiguous_file_is_refused_until_told(read, text, cause, remedy, value):
    with pytest.raises(ValueError, match=f"data.csv.*{cause}"):
        read(text)
    assert read(text, **remedy)["a"][0] == value


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("", "a.csv", "empty"),
        ("a,b\n", "a.csv", "no rows"),
        ("a,a\n1,2\n", "a.csv", "2 columns called 'a'"),
        ("a,b\n1,x\n2,y,z\n3,w\n", "a.csv", "Row 3 has more cells"),
        ('a,b\n1,"x\n2,y\n', "a.csv", "quote in row 2"),
        ('a,b\n1,x\n"2,y\n3,z\n', "a.csv", "quote in row 3"),
        ("a,b\n1,x\na,b\n2,y\n3,z\n", "a.csv", "Row 3 repeats the header"),
        ("a,b\n1,2\n3,4\n\nc,d\n5,6\n7,8\n9,1\n", "a.csv", "Row 2.*holds data, but a table begins in row 5"),
        ("a,b\n5%,1\n7,2\n", "a.csv", "row 3.*among percentages"),
        (bytes(range(256)) * 9, "a.csv", "cannot be read as text"),
        ("a,b\n1,2\n", "a.xlsx", "no workbook"),
        ("a,b\n1,2\n", "a.parquet", "Parquet"),
        ("a,b\n1,2\n", "a.csv.gz", "compressed"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(read, content, name, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read(content, name=name)


@pytest.mark.parametrize(
    ("text", "notice", "expected"),
    [
        ("a,n\nx,1\ny,2\nTotal,3\n", "totals", ["x", "y"]),
        ("a\nx\n\ny\nx\n", "Row 3 is empty", ["x", "y", "x"]),
        ("a,n\nwet,1\nWet,2\n", "both 'Wet' and 'wet'", ["wet", "Wet"]),
    ],
)
def test_a_judgement_is_announced(read, text, notice, expected):
    with pytest.warns(eg.AccuracyWarning, match=notice):
        assert read(text, labels=["a"])["a"] == expected
    with pytest.warns(eg.AccuracyWarning, match=notice):
        assert read(text)["a"] == expected


def test_a_stray_word_among_numbers_is_announced(read):
    with pytest.warns(eg.AccuracyWarning, match="row 4 has 'about 3'"):
        assert read("n,x\n1,1\n2,2\n3,about 3\n4,4\n5,5\n")["x"][2] == "about 3"


@given(
    st.lists(st.floats(allow_nan=False), min_size=1, max_size=8),
    st.sampled_from([(",", "."), ("\t", "."), (";", ","), ("\t", ",")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["é", "a;b", "x, y", 'say "no"', "NA", "01"]),
)
def test_what_pandas_writes_comes_back_exactly(tmp_path_factory, values, marks, encoding, label):
    table = pd.DataFrame({"x": [0.5, *values], "label": ["a", *[label] * len(values)]})
    path = tmp_path_factory.mktemp("tables") / "data.csv"
    table.to_csv(path, sep=marks[0], decimal=marks[1], encoding=encoding, index=False)
    assert eg.read_table(path).to_dict("list") == table.to_dict("list")


def test_the_reference_tables_are_read_as_pandas_reads_them(shared_data):
    paths = [path for path in shared_data.glob("*/*.csv") if path.name != "saw_cubic.csv"]
    assert len(paths) > 20
    for path in paths:
        ours, theirs = eg.read_table(path), pd.read_csv(path)
        for name in ours.select_dtypes("datetime"):
            theirs[name] = pd.to_datetime(theirs[name])
        pd.testing.assert_frame_equal(ours, theirs, check_dtype=False, rtol=1e-13, obj=path.name)


@pytest.mark.parametrize("rows", [3, 1500])
@pytest.mark.parametrize(("last", "value"), [("1,500", 1.5), ("1.234,5", 1234.5), ("NA", np.nan), ("7", 7)])
def test_a_late_cell_is_read_with_the_decimal_comma_of_the_first(read, rows, last, value):
    column = read("n\tx\n" + "1\t0,25\n" * rows + f"2\t{last}\n")["x"]
    np.testing.assert_equal(column, [0.25] * rows + [value])


@pytest.mark.parametrize(("last", "is_code"), [("007", True), ("1" * 19, True), ("0", False), ("0.5", False)])
def test_one_late_code_keeps_a_column_as_text(read, last, is_code):
    column = read("id,x\n" + "12,a\n" * 1500 + f"{last},a\n")["id"]
    assert column[-1] == (last if is_code else float(last))
