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
        "M;N;K;layout\n16;4\xa0096;1’024;NT\n1;2;3\n".encode("cp1252"),
        "M;N;K;layout\n１６;4\u202f096;1\xa0024;NT\n1;2;3\n\x1a",
        "名前,M,N,K,layout\n表、,16,4096,1024,NT\n層,1,2,3\n".encode("shift_jis"),
        "\ufeffM\tN\tK\tlayout\r\n16\t4096\t1024\tNT\r\n1\t2\t3\r\n".encode("utf-16-be"),
        "M (tokens),K (in),N (out),layout\n16,1024,4096,NT\n1,3,2\n",
        "M (all tokens)  K [in]  N (out)  layout\n16 1024 4096 NT\n1 3 2\n",
        'tokens (M),"K\n(in)",N,N (padded),layout,note\n16,1024,4096,8,NT,"was\n7,7,7,7"\n1,3,2\n',
        "```csv\nname,M,N,K,layout\nq\0kv,16,4096,1024,NT\nmlp,1,2,3\n```\n",
        "# M K N\n16 1024 4096 NT\n1 3 2\n",
        "#,M,K,N,layout\n1,16,1024,4096,NT\n2,1,3,2\n",
        "# sizes are M N K\n16 4096 1024 NT\n#7 7 7\n1 2 3\n",
        "# K,N,M\nM,N,K,layout\n16,4096,1024,NT\n# K,N,M\n1,2,3\n",
        'name,M,N,K,layout\n#1 qkv,16,4096,1024,NT\n# decode\n"#mlp",1,2,3\n',
        "| **M** | **N** | **K** | layout |\n|--:|---|---|:-:|\n| 16 | 4096 | 1024 | NT |\n| 1 | 2 | 3 | |\n",
        'M,N,K,layout\n1.6E+01,4.096000000000000000e+03,"1,024.000",NT\n1e0,2.0000,"3,00E+00"\n',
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
        ("tokens,in,out\n8,16,32\n", "line 1: 'tokens,in,out' is neither a row nor a header"),
        ("tokens in out\n8 16 32\n", "line 1: .* neither"),
        ("all tokens  in features  out features\n8 16 32\n", "line 1: .* neither"),
        ("Shapes as MxKxN\n8,16,32\n", "line 1: .* neither"),
        ("# columns: M, K, N\n8,16,32\n", "line 1: .* neither"),
        ("1k,2k,4k\n8,16,32\n", "line 1: .* neither"),
        ("8x8x8\n8,16,32\n", "line 1: .* neither"),
        ("M (x1000),N,K\n1,2,3\n", "line 1: .* no column M"),
        ("8,16,32\nM,N,K\n1,2,3\n", "line 1: this row is above the header, on line 2"),
        ("M,N,K\n1,2,3\nM,K,N\n1,2,3\n", "line 3: M is 'M'"),
        ("name,M,N,K\na,1,2,3\nb,4,5,6\nTotal,5,7,9\n", "line 4: it looks like a summary"),
        ("name,M,N,K\na,1,2,3\nb,3,4,5\nAverage,2,3,4\n", "line 4: it looks like a summary"),
        ("M,N,K\n1,2,3\n4,5,6\n\n5,7,9\n", "line 5: it looks like a summary"),
        ("M,N,K\n2⁴,8,8\n", "line 2: M is '2⁴'"),
        ("M,N,K\n2¹²,8,8\n".encode("cp1252"), "line 2: M is '2¹²'"),
        ("M,N,K\n4.10E+03,8,8\n", "line 2: M is .* may have been rounded"),
        ("M,N,K\n1.65E+01,8,8\n", "line 2: M is .* whole number"),
        ("M,N,K\n0.128,8,8\n", "line 2: M is '0.128'"),
        ("M;N;K\n128,000;8;8\n", "line 2: M is '128,000', which may or may not"),
        ("M,N,K,note\n1,4,096,3\n", "line 2: '4,096' may be one number or two"),
        ("M,N,K,order\n1,2,3,NT\n", "line 2: 'NT' looks like a layout"),
        ('M,N,K,note\n1,2,3,"a\nb"\n[/b],2,3\n', r"line 4: M is '\[/b\]'"),
        (b"PK\x03\x04\x14\0\0\0\x08\0\xe9", "is not text; save it as CSV"),
        ("M,N,K\n", "no rows"),
        ("", "no header"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, contents, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, contents)


def test_a_sweep_that_adds_up_is_no_total(tmp_path):
    assert read(tmp_path, "8,8,8\n16,16,16\n24,24,24\n")[-1] == Case(24, 24, 24)


def test_a_comment_that_could_be_a_row_is_not_skipped_silently(tmp_path, capsys):
    assert read(tmp_path, "name,M,N,K\n#qkv,8,16,32\nmlp,1,2,3\n") == [Case(1, 2, 3)]
    assert "line 2: skipped as a comment; if '#qkv' is a name" in capsys.readouterr().err


def test_a_shape_on_the_command_line():
    assert [parse_shape("16x4096x1024:nt"), parse_shape("1×2×3")] == EXPECTED
    with pytest.raises(ValueError, match="'16x4096' is not a shape"):
        parse_shape("16x4096")
