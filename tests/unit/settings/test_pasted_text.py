"""Settings and profiles with what a web page or a word processor leaves in text."""

from pathlib import Path

import pytest

from greentrain import SettingError
from greentrain.settings import Settings, resolve_settings
from greentrain.sites import load_site

CODER = "\U0001f469\u200d\U0001f4bb"


def test_a_name_may_have_pasted_spaces_and_joiners():
    assert Settings.parse({"project": f"our\u00a0runs {CODER}"}).project == f"our runs {CODER}"
    Path("site.toml").write_text(f'title = "{CODER}"', encoding="utf-8")
    assert load_site("site.toml").title == CODER


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pue =\u00a01.2", "a no-break space"),
        ("region = \u201cFR\u201d", "curly quotes"),
        ("```toml\npue = 1.2\n```", "a line of ```"),
        ("pue = 1.2\rwue = 2\r", "CR alone"),
        ('name = "\u201ca\u00a0b\u201d"\nregion = FR', "Text needs quotes"),
    ],
)
def test_what_toml_forbids_is_named(text, cause):
    Path("greentrain.toml").write_bytes(text.encode())
    with pytest.raises(SettingError, match=cause):
        resolve_settings(environ={})
