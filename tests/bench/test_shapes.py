import pytest

from gemmsmith.cli.bench.cases import Case
from gemmsmith.cli.bench.shapes import parse_shape, read_shapes

EXPECTED = [Case(16, 4096, 1024, "NT"), Case(1, 2, 3)]


def read(tmp_path, contents):
    path = tmp_path / "shapes.csv"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_shapes(path)


@pytest.mark.parametrize(
    "contents",
    [
        "M,N,K,layout\n16,4096,1024,NT\n1,2,3,\n",
        "16,4096,1024,NT\n1,2,3",
        "\ufeffLayout;k;n;m\r\nnt;1024;4096;16\r\n;;;\r\n\r\ntn;3;2;1\r\n",
        "Shapes of 12 layers, 2026\n\nm\tn\tk\tlayout\tnote\n16\t4096\t1024\tNT\tup, gate\n1\t2\t3\n",
        "Shapes of 12 layers\n  16   4096  1024  NT\n# decode\n   1      2     3\n",
        'sep=,\n"M","N","K","layout"\n"16.0","4,096"," 1024 ","NT"\nM,N,K,layout\n1,2,3,TN\n',
        "| M | N | K | layout |\n| 16 | 4 096 | 1.024 | NT |\n| 1 | 2 | 3 | |\n",
        "M,N,K,layout\r16,4096,1024,NT\r1,2,3\r".encode("utf-16"),
        "Größen\nM;N;K;layout\n16;4096;1024;NT\n1;2;3\n".encode("cp1252"),
    ],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, contents):
    assert read(tmp_path, contents) == EXPECTED


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("M,N,K\n1,2,3\n\n1,two,3\n", "line 4: N is 'two'"),
        ("M,N,K\n#REF!,2,3\n1,2,3\n", "line 2: M is '#REF!'"),
        ("M,N,K\n1,2\n", "line 2: K is missing"),
        ("x,2,3\n1,2,3\n", "line 1: M is 'x'"),
        ("M,N,K\n1,4,096,3\n", "line 2: it has 4 values for 3 columns"),
        ("M,N,K\n1.5,2,3\n", "line 2: M is '1.5'"),
        ("M,N,K\n128.000,2,3\n", "line 2: M is '128.000', which may or may not"),
        ("M,N,K\n0,2,3\n", "line 2: M is '0'"),
        ("1,2,3,XX\n", "line 1: the layout is 'XX'"),
        ("M,N,K,m\n1,2,3,4\n", "names a column twice"),
        ("K,N,rows\n1,2,3\n", "line 1: .* no column M"),
        ("M,N,K\n", "no rows"),
        ("", "no header"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, contents, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, contents)


def test_a_shape_on_the_command_line():
    assert [parse_shape("16x4096x1024:nt"), parse_shape("1×2×3")] == EXPECTED
    with pytest.raises(ValueError, match="'16x4096' is not a shape"):
        parse_shape("16x4096")
