import pytest

from greentrain.core.errors import SettingError
from greentrain.core.io.csv_files import read_table


def numbers(tmp_path, text):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    table = read_table(tmp_path / "t.csv", ["cap_w"])
    return [table.number(row, "cap_w") for row in table.rows]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cap_w,x\n1.234,1\n2e3,1\nN/A,1", [1.234, 2000, None]),
        ("A title; of sorts\n\n Cap W ;x\n1.234;0,5\n1,234;1\n1 234,5;1", [1234, 1.234, 1234.5]),
        ("x,cap_w\n-,W\na,1\nb,2\nTotal,3\nSource: us", [1, 2]),
        ('cap_w,x\n"1,234",0.5\n"1,234.5",1', [1234, 1234.5]),
        ("x\tCAP-W\t\n1\t\u22122,5\t\n1\nx\tCAP-W\t\n", [-2.5, None]),
    ],
)
def test_numbers_follow_the_files_own_convention(tmp_path, text, expected):
    assert numbers(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('cap_w,x\n\n"1,234",1', "line 3.*thousands mark"),
        ("cap_w;x\n1.234;1", "line 2.*thousands mark"),
        ("cap_w,x\ninf,1", "line 2.*not a number"),
        ("cap_w,x\n1e999,1", "not a number"),
        ("cap_w,x\n.,1", "not a number"),
        ('cap_w,x\n"' + "1" * 200_000, "line 2"),
        ("cap,x\n1,1", "no header row with the columns cap_w"),
    ],
    ids=range(7),
)
def test_errors_name_the_line(tmp_path, text, message):
    with pytest.raises(SettingError, match=message):
        numbers(tmp_path, text)


def test_what_is_too_large_or_no_file_is_refused(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(65 << 20)
    for name, message in (("big.csv", "over 64 MiB"), ("gone.csv", "cannot read"), (".", "not a")):
        with pytest.raises(SettingError, match=message):
            read_table(tmp_path / name, ["x"])
