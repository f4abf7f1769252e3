import pytest

from greentrain.core.errors import SettingError
from greentrain.core.io.text_files import read_text

WESTERN = ["", "é", "€", "Zeit;Preis (€/MWh)\n1;2", "# Größe\nt,£/MWh", "“a” \u2013 b…", "°C ± µ ²"]
BEYOND = ["time,gCO₂eq/kWh\n2024-01-01 00:00Z,57\n", "x,\u22121", "時間,排出係数", "Łódź,1"]


def read(tmp_path, content, **limit):
    (tmp_path / "file").write_bytes(content)
    return read_text(tmp_path / "file", **limit)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_short_or_a_long_file_is_read_as_it_was_saved(tmp_path, encoding):
    for text in WESTERN + BEYOND * (encoding != "cp1252"):
        for padded in (text, text + "\n1,2" * 2000, "1,2\n" * 2000 + text):
            assert read(tmp_path, padded.encode(encoding)) == padded


def test_the_numbers_of_a_file_in_another_code_page_are_kept(tmp_path):
    assert read(tmp_path, "時間、排出係数\n1,2".encode("cp932")).endswith("\n1,2")


def test_every_line_ending_is_a_newline(tmp_path):
    assert read(tmp_path, b"a\r\nb\rc\n") == "a\nb\nc\n"


@pytest.mark.parametrize("content", [b"PK\x03\x04\x14\0\x06\0\xff", "t,x".encode("utf-16-le")])
def test_what_is_no_text_is_refused_with_the_fix(tmp_path, content):
    with pytest.raises(SettingError, match=r"not a text file\. Save it as UTF-8"):
        read(tmp_path, content)
