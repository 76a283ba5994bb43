"""Delimited text input: dialect detection, ambiguous files, splits and integer parsing."""

import bz2
import csv
import gzip
import io
import lzma
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distfactor import InputError, configure, read_graph
from distfactor.io.text import reader as text_reader
from distfactor.io.text.integer_parser import parse_integer_rows, parse_integers
from tests.graph.expected import build_expected_entries, read_names
from tests.support import read_entries

INTEGER_ID_ROWS = [(1, 2, 0.5), (2, 3, 1.25), (3, 10, 1200), (10, 1, 2), (2, 10, 3.5)]
STRING_ID_ROWS = [("007", "7", 0.5), ("NA", "1e5", 2), ("Zürich", "7", 1.5), ("null", "100000", 4), ("7", "NA", 1)]
HEADER = ("source", "target", "weight")


def format_lines(rows, delimiter=",", line_ending="\n", format_field=str):
    """Format `rows` as delimited text, applying `format_field` to each value."""
    return "".join(delimiter.join(map(format_field, row)) + line_ending for row in rows)


def quote_field(value):
    return f'"{value}"'


def convert_to_decimal_commas(rows):
    """Return `rows` with each weight formatted as a string with a decimal comma."""
    return [(*row[:2], str(row[2]).replace(".", ",")) for row in rows]


DIALECT_FORMATTERS = {
    "commas": format_lines,
    "tabs": lambda rows: format_lines(rows, "\t"),
    "semicolons": lambda rows: format_lines(rows, ";"),
    "pipes": lambda rows: format_lines(rows, "|"),
    "spaces": lambda rows: format_lines(rows, " "),
    "aligned": lambda rows: format_lines(rows, " ", format_field="{:>9}".format),
    "comma and space": lambda rows: format_lines(rows, ", "),
    "padded": lambda rows: format_lines(rows, " ; ", " \n"),
    "padded and quoted": lambda rows: format_lines(rows, " , ", format_field=quote_field),
    "byte-order mark": lambda rows: "\ufeff" + format_lines(rows),
    "CRLF": lambda rows: format_lines(rows, line_ending="\r\n"),
    "CR": lambda rows: format_lines(rows, line_ending="\r"),
    "no last newline": lambda rows: format_lines(rows)[:-1],
    "quoted": lambda rows: format_lines(rows, format_field=quote_field),
    "quoted with spaces": lambda rows: format_lines(rows, "  ", format_field=quote_field),
    "blank rows": lambda rows: "\n" + format_lines(rows, line_ending="\n\n,,\n  \n"),
    "trailing commas": lambda rows: format_lines(rows, line_ending=",\n"),
    "comments": lambda rows: "# a, b\n%\n" + format_lines(rows, line_ending="\n% one, two, three\n#\n") + "#end",
    "upper case": lambda rows: format_lines([tuple(map(str.upper, row)) if row == HEADER else row for row in rows]),
    "decimal commas": lambda rows: format_lines(convert_to_decimal_commas(rows), ";"),
    "decimal commas and tabs": lambda rows: format_lines(convert_to_decimal_commas(rows), "\t"),
    "decimal commas and spaces": lambda rows: format_lines(convert_to_decimal_commas(rows), " "),
    "decimal commas in quotes": lambda rows: format_lines(convert_to_decimal_commas(rows), format_field=quote_field),
}


@pytest.mark.parametrize("dialect", DIALECT_FORMATTERS)
@pytest.mark.parametrize("rows", [INTEGER_ID_ROWS, STRING_ID_ROWS], ids=["numbers", "words"])
@pytest.mark.parametrize("header", [[HEADER], []], ids=["header", "no header"])
def test_each_dialect_gives_expected_entries(write_file, dialect, rows, header):
    graph = read_graph(write_file(DIALECT_FORMATTERS[dialect](header + rows)), weight=None if header else True)
    assert read_entries(graph) == build_expected_entries(rows)


@pytest.mark.parametrize("title", ["Friendships", "Who knows whom, 2026", "Export,,\n,,\nby HR,,", "sep=,", "a,b,c"])
@pytest.mark.parametrize("rows", [INTEGER_ID_ROWS, STRING_ID_ROWS], ids=["numbers", "words"])
def test_title_above_header_is_skipped(write_file, title, rows):
    assert read_entries(read_graph(write_file(f"{title}\n{format_lines([HEADER, *rows])}"))) == build_expected_entries(
        rows
    )


PATH_EDGES = [(1, 2), (2, 3), (3, 4)]
UNAMBIGUOUS_CASES = {
    "u v\n1 2\n2 3\n3 4\n": PATH_EDGES,
    "Edges\n1,2\n2,3\n3,4\n": PATH_EDGES,
    "The edges of a path\nu v\n1 2\n2 3\n3 4\n": PATH_EDGES,
    "1\t2\n2 3\n 3 \t 4\n": PATH_EDGES,
    "# FromNodeId\tToNodeId\n1\t2\n#9\t9\n2\t3\n3\t4\n": PATH_EDGES,
    "1,2 # the first\n2,3\n3,4\t# the last\n": PATH_EDGES,
    "1 2 {}\n2 3 {}\n3 4 {}\n": PATH_EDGES,
    ",src,dst\n0,1,2\n1,2,3\n2,3,4\n": PATH_EDGES,
    ",0,1\n0,1,2\n1,2,3\n2,3,4\n": PATH_EDGES,
    '"from" "to"\n"1" 1 2\n"2" 2 3\n"3" 3 4\n': PATH_EDGES,
    "src,dst\n1,2,\n2,3,\n3,4,\n": PATH_EDGES,
    "dst,src\n2,1\n3,2\n4,3\n": PATH_EDGES,
    "\ufeffsrc,dst\n1,2\n\ufeffsrc,dst\n2,3\n3,4\n": PATH_EDGES,
    "Path report\n1\t2\n2\t3\n3\t4\n": PATH_EDGES,
    "target id\tsource id\n2\t1\n3\t2\n4\t3\n": PATH_EDGES,
    "1, 2\n2, 3\n3, 4\n": PATH_EDGES,
    "1.0,2.0\n": [("1.0", "2.0")],
    'src dst\n0 "a,b"\n0 "c,d"\n': [("0", "a,b"), ("0", "c,d")],
    "1,2\n": [(1, 2)],
    "0,1\n1,2\n": [(0, 1), (1, 2)],
    "-1 18\n": [(-1, 18)],
    "1 18446744073709551615\n": [(1, 2**64 - 1)],
    "-1 18446744073709551615\n": [("-1", str(2**64 - 1))],
    "7,007\n+7,7.0\n0,-0\n": [("7", "007"), ("+7", "7.0"), ("0", "-0")],
    "0,1\nann,bob\n": [("ann", "bob")],
    "ann,bob\nbob,cy\n": [("ann", "bob"), ("bob", "cy")],
    "ann,bob\nbob,cy\n1,2\nann,cy\n": [("ann", "bob"), ("bob", "cy"), ("1", "2"), ("ann", "cy")],
    "ann,bob\nuser,item\nbob,cy\n": [("ann", "bob"), ("user", "item"), ("bob", "cy")],
    "seed,plant\nplant,tree\n": [("seed", "plant"), ("plant", "tree")],
    "node1,node2\nnode3,node4\n": [("node1", "node2"), ("node3", "node4")],
    "n/a,2\n2,3\n": [("n/a", "2"), ("2", "3")],
    "Ann Lee,Bob Ray\nBob Ray,Cy Young\n": [("Ann Lee", "Bob Ray"), ("Bob Ray", "Cy Young")],
    "Lee, Ann;Ray, Bob\nRay, Bob;Li, Cy\n": [("Lee, Ann", "Ray, Bob"), ("Ray, Bob", "Li, Cy")],
    'src,dst\n" a",a\n"b, ""c""",5" disk\n': [(" a", "a"), ('b, "c"', '5" disk')],
    "src,dst\nC#,F#\n%C3%81,100%\n": [("C#", "F#"), ("%C3%81", "100%")],
    "http://a/x,y http://b\nhttp://b http://c\nhttp://c http://d\n": [
        ("http://a/x,y", "http://b"),
        ("http://b", "http://c"),
        ("http://c", "http://d"),
    ],
}


@pytest.mark.parametrize("text", UNAMBIGUOUS_CASES)
def test_unambiguous_text_preserves_all_rows_and_ids(write_file, text):
    assert read_entries(read_graph(write_file(text), kind="directed")) == build_expected_entries(
        UNAMBIGUOUS_CASES[text], "directed"
    )


# Each case has the text, the expected error, the options that resolve the ambiguity, and the rows that they give.
AMBIGUOUS_CASES = [
    ("ann,bob\ncy,dee\n", "--header or --no-header", {"header": False}, [("ann", "bob"), ("cy", "dee")]),
    ("ann,bob\ncy,dee\n", "--header or --no-header", {"header": True}, [("cy", "dee")]),
    ("from,to\nto,be\n", "--header or --no-header", {"header": False}, [("from", "to"), ("to", "be")]),
    ("a,b\nfrom,to\nb,c\n", "matches a header", {"header": False}, [("a", "b"), ("from", "to"), ("b", "c")]),
    ("1 2 5\n2 3 6\n", "--weight 3 or --no-weight", {"weight": "3"}, [(1, 2, 5), (2, 3, 6)]),
    ("1 2 5\n2 3 6\n", "--weight 3 or --no-weight", {"weight": False}, [(1, 2), (2, 3)]),
    ("src,dst,\n1,2,5\n", "--weight 3 or --no-weight", {"weight": True}, [(1, 2, 5)]),
    ("src,dst,count\n1,2,5\n", "--weight count or --no-weight", {"weight": "COUNT"}, [(1, 2, 5)]),
    ("a is b\nb is c\n", "--source and --target", {"source": "1", "target": "3"}, [("a", "b"), ("b", "c")]),
    ("src,dst\n#a,b\nb,c\n", "--comments", {"comments": ""}, [("#a", "b"), ("b", "c")]),
    ("src,dst\n#a,b\nb,c\n", "--comments", {"comments": "#"}, [("b", "c")]),
    ("src;dst;weight\n1;2;1,234\n", "--decimal", {"decimal": ","}, [(1, 2, 1.234)]),
    ('src\tdst\n"A"_b\tA_b\n', "--no-quotes", {"quotes": False}, [('"A"_b', "A_b")]),
    ("1:2\n2:3\n", "--delimiter", {"delimiter": ":"}, [(1, 2), (2, 3)]),
]


@pytest.mark.parametrize(("text", "message", "options", "rows"), AMBIGUOUS_CASES)
def test_ambiguous_text_raises_until_option_is_passed(write_file, text, message, options, rows):
    with pytest.raises(InputError, match=message):
        read_graph(write_file(text), kind="directed")
    assert read_entries(read_graph(write_file(text), kind="directed", **options)) == build_expected_entries(
        rows, "directed"
    )


@pytest.mark.parametrize("preamble", ["user_id,item_id", "% bip unweighted", "# userId,movieId"])
def test_bipartite_header_or_comment_requires_kind_option(write_file, preamble):
    path = write_file(f"{preamble}\n1,1\n1,2\n")
    with pytest.raises(InputError, match="--kind bipartite"):
        read_graph(path)
    assert read_graph(path, kind="bipartite").shape == (1, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",2\n2,3\n3,4\n", r"1 null id\(s\) in column '1'"),
        ("1\t\t0\n2\t\t0\n", "--weight 3"),
        ("#N/A,2\n2,3\n3,4\n", "may be a comment"),
        ("src,dst\n1,2.0\n2,3.0\n", "'dst' .* formats ids like 7.0"),
        ("1\n2,3\n3,4\n", "Expected 2 columns, got 1"),
        ("ann\nbob,cy\ncy,dee\n", "Expected 2 columns, got 1|may be a header"),
        ("1,2\n2,3\n3,4,5\n", "Expected 2 columns, got 3: 3,4,5"),
        ("src,dst\n1,2,5\n2,3,6\n", "2 names over 3 columns"),
        ('src,dst,note\n1,2,"5 inch\n2,3,x\n3,4,y"\n', "misplaced closing quote"),
        ("src,dst,weight\n1,2,\n2,3,nan\n3,4,1\n", r"2 null, NaN or infinite weight\(s\) in column 'weight'"),
        ("src,dst,weight\n1,2,heavy\n", "'heavy' is not a number"),
        ("src;dst;weight\n1;2;0,5\n2;3;1.234\n", "may be thousands separators"),
        ("1 2 {'weight': 4}\n", "write_weighted_edgelist"),
        ('{"src":1,"dst":2}\n', "JSON"),
        ("%%MatrixMarket matrix coordinate pattern general\n3 3 1\n1 2\n", "--format mtx"),
        ("src,dst\nZürich,Bern\n".encode("latin-1"), "UTF-8"),
        ("src,dst\n1,2\n".encode("utf-16"), "UTF-8"),
        ("", "empty"),
        ("# nothing\n\n", "empty"),
        ("src,dst\n", "empty"),
    ],
)
def test_malformed_text_raises_input_error(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_graph(write_file(text))


def test_row_equal_to_ambiguous_header_raises_input_error(write_file):
    with pytest.raises(InputError, match="equals its header"):
        read_graph(write_file("a,b\nb,c\na,b\n"), header=True)


def test_string_id_invalid_utf8_and_first_row_after_sample_are_detected(write_file):
    rows = [(index, index + 1) for index in range(40_000)]
    graph = read_graph(write_file(format_lines([*rows, ("007", 7)])))
    assert read_entries(graph) == build_expected_entries(
        [(str(source), str(target)) for source, target in [*rows, ("007", 7)]]
    )
    with pytest.raises(InputError, match="UTF-8"):
        read_graph(write_file(format_lines(rows).encode() + b"1,\xfc\n"))
    assert read_graph(write_file("# licence\n" * 40_000 + "1 2\n")).edges == 1


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_compressed_text_is_read_and_truncation_raises(write_file, module):
    data = module.compress(format_lines([HEADER, *STRING_ID_ROWS]).encode())
    file_name = {gzip: "edges.csv.gz", bz2: "edges.bz2", lzma: "EDGES.XZ"}[module]
    assert read_entries(read_graph(write_file(data, file_name))) == build_expected_entries(STRING_ID_ROWS)
    with pytest.raises(InputError, match="truncated"):
        read_graph(write_file(data[:-12], file_name))


def test_compressed_file_gives_same_graph_for_any_thread_count(write_file, rng):
    rows = np.column_stack([rng.integers(10**6, 10**6 + 300, (450_000, 2)), rng.integers(1, 10**5, 450_000)]).tolist()
    file = write_file(gzip.compress(format_lines([HEADER, *rows]).encode(), 1), "edges.csv.gz")
    with configure(threads=1):
        serial_graph = read_graph(file, kind="directed")
    with configure(threads=4):
        parallel_graph = read_graph(file, kind="directed")
    assert parallel_graph.facts.fingerprint == serial_graph.facts.fingerprint
    assert read_entries(parallel_graph) == pd.DataFrame(rows).groupby([0, 1])[2].sum().to_dict()


@pytest.mark.parametrize(
    "file_texts",
    [
        ["src,dst\n1,2\n", "src,dst\n2,3\n3,4\n"],
        ["src,dst\n1,2\n", "DST,SRC\n3,2\n4,3\n"],
        ["src,dst\n1,2\n", "2,3\n", "3,4"],
        ["", "src,dst\n", "# none\n", "src,dst\n1,2\n2,3\n3,4\n", "src,dst\n"],
        ["src,dst\n", "1,2\n2,3\n", "3,4\n"],
    ],
)
def test_files_with_varying_headers_are_read_as_one_graph(write_file, file_texts):
    directory = write_file("", "edges/_SUCCESS").parent
    for index, text in enumerate(file_texts):
        write_file(text, f"edges/part-{index}.csv")
    assert read_entries(read_graph(directory, kind="directed")) == build_expected_entries(PATH_EDGES, "directed")


@pytest.mark.parametrize("first_file_text", ["1,2\n", "src,dst\n1,2\n"])
def test_different_header_in_later_file_raises_input_error(write_file, first_file_text):
    write_file(first_file_text, "edges/a.csv")
    with pytest.raises(InputError, match=r"b\.csv has the columns source, target"):
        read_graph(write_file("source,target\n2,3\n", "edges/b.csv").parent)


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("split_bytes", [61, 64, 257])
def test_byte_range_splits_read_each_row_once(write_file, monkeypatch, line_ending, split_bytes):
    monkeypatch.setattr(text_reader, "_SPLIT_BYTES", split_bytes)
    monkeypatch.setattr(text_reader, "_BLOCK_BYTES", 20)
    rows = [(f"ü{index % 17}" + "x" * (150 if index == 30 else 0), f"n{index % 13}", index + 1) for index in range(60)]
    path = write_file("\ufeff# comment" + line_ending + format_lines([HEADER, *rows], line_ending=line_ending))
    assert read_entries(read_graph(path)) == build_expected_entries(rows)


def test_text_input_on_cluster_gives_expected_entries(write_file, client, rng):
    rows = [tuple(row) for row in rng.integers(1, 300, (2000, 3)).tolist()]
    write_file(gzip.compress(format_lines([HEADER, *rows[:900]], ";").encode()), "edges/a.csv.gz")
    directory = write_file(format_lines([HEADER, *rows[900:]], ";"), "edges/b.csv").parent
    assert read_entries(read_graph(directory, kind="directed")) == build_expected_entries(rows, "directed")


QUOTED_IDS = st.text(st.sampled_from("ab017 ,;|\t\"'#%.-ü"), min_size=1, max_size=4)


@settings(max_examples=80)
@given(st.lists(st.tuples(QUOTED_IDS, QUOTED_IDS), min_size=1, max_size=6), st.sampled_from(",;\t| "))
def test_quoted_ids_round_trip_through_csv_writer(tmp_path_factory, rows, delimiter):
    rows = [*rows, ("x", "y")]
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows([("src", "dst"), *rows])
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    path.write_text(stream.getvalue(), "utf-8", newline="")
    assert read_entries(read_graph(path, kind="directed")) == build_expected_entries(rows, "directed")


UNQUOTED_IDS = st.sampled_from(["1", "2", "07", "ann", "bob", "NA", "id", "x1", "x2", "a.b", "Ann Lee", "1e5"])


@settings(max_examples=80)
@given(st.lists(st.tuples(UNQUOTED_IDS, UNQUOTED_IDS), min_size=1, max_size=6), st.sampled_from(",;\t"), st.booleans())
def test_unquoted_ids_are_read_completely_or_rejected(tmp_path_factory, rows, delimiter, has_header):
    rows = [*rows, ("zed", "zoe")] * 2
    path = tmp_path_factory.getbasetemp() / "words.csv"
    path.write_text(format_lines([("Source", "Target")] * has_header + rows, delimiter))
    try:
        graph = read_graph(path, kind="directed", repeats="sum")
    except InputError as error:
        assert not has_header and "header" in str(error)
    else:
        assert read_entries(graph) == build_expected_entries(rows, "directed", "sum")


EXPECTED_NAMES = {1: "Ann Lee", 2: "Zürich", 3: "NA", 9: None}


@pytest.mark.parametrize(
    "text",
    [
        "id,name\n1,Ann Lee\n2,Zürich\n3,NA\n9,\n",
        "\ufeffPeople\r\n\r\nLabel;Id\r\nAnn Lee;1\r\nZürich;2\r\nNA;3\r\n;9\r\n",
        "# people\n1\tAnn Lee\n2\tZürich\n3\tNA\n9\t\n",
        'node   name\n1 "Ann Lee"\n2   Zürich\n3 NA\n9 ""\n',
        "name,age,user_id\nAnn Lee,30,1\nZürich,31,2\nNA,32,3\n,33,9\n",
    ],
)
def test_node_list_provides_names(write_file, text):
    assert read_names(read_graph(write_file("1,2\n2,3\n"), nodes=write_file(text, "nodes.txt")).rows) == EXPECTED_NAMES


@pytest.mark.parametrize("preamble", ["", "node\n", "ID\n", "username\n", "% who\n"])
def test_single_column_node_list_preserves_ids(write_file, preamble):
    nodes = write_file(f"{preamble}Ann Lee\nBob Ray\n\n007\n", "nodes.txt")
    graph = read_graph(pd.DataFrame({"src": ["Ann Lee"], "dst": ["7"]}), nodes=nodes)
    assert sorted(graph.nodes["node"].compute()) == ["007", "7", "Ann Lee", "Bob Ray"]


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ("id\n", "is empty"), ("id\n1.0\n", "like 7.0")])
def test_invalid_node_list_raises_input_error(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_graph(write_file("1,2\n"), nodes=write_file(text, "nodes.txt"))


BOUNDARY_INTEGERS = st.sampled_from([-(2**63), 0, 2**63, 2**64, *(10**power for power in range(7, 26))])


@settings(max_examples=400)
@given(
    st.builds(lambda boundary, offset: str(boundary + offset), BOUNDARY_INTEGERS, st.integers(-2, 2))
    | st.text("0123456789-/:é ")
)
def test_integer_parsers_accept_only_canonical_integers(text):
    is_canonical = re.fullmatch(r"0|-?[1-9][0-9]*", text)
    for id_type, value_range in ((pa.int64(), range(-(2**63), 2**63)), (pa.uint64(), range(2**64))):
        actual = parse_integers(pa.array(["123", text]), id_type)
        assert (actual and actual.to_pylist()) == (
            [123, int(text)] if is_canonical and int(text) in value_range else None
        )
    is_valid_int64 = is_canonical and -(2**63) <= int(text) < 2**63
    for rows in ([(1, 22), (text, 3)], [(1, 22), (3, text)]):
        columns = parse_integer_rows(f"\n{format_lines(rows)}".encode(), ord(","), 2)
        actual = columns and list(zip(*(column.to_pylist() for column in columns), strict=True))
        assert actual == ([tuple(map(int, row)) for row in rows] if is_valid_int64 else None)


@pytest.mark.parametrize("text", ["1,2\n3\n", "1,2,3\n", "1,\n", ",1\n", "1;2\n", "1,2\n\n3,", "1,2.5\n", '"1",2\n'])
def test_parse_integer_rows_returns_none_for_malformed_rows(text):
    assert parse_integer_rows(f"{text}\n".encode(), ord(","), 2) is None


@pytest.mark.parametrize("last_id", ["7", "007"])
def test_integer_rows_keep_column_order_and_fall_back_on_noncanonical_id(write_file, last_id):
    rows = [(index, index + 1, index % 5 + 1) for index in range(10, 100_000)]
    text = "weight,target,source\n" + format_lines([row[::-1] for row in rows]) + f"2,{last_id},10\n"
    id_type = int if last_id == "7" else str
    expected = [(id_type(source), id_type(target), weight) for source, target, weight in [*rows, (10, last_id, 2)]]
    assert read_entries(read_graph(write_file(text))) == build_expected_entries(expected)
