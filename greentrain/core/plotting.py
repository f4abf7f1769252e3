"""Making and saving a matplotlib figure, with errors that a user can act on."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from greentrain.core.errors import SettingError, writing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf")
BLUE, GREEN, GREY, AMBER, RED = "#2f6690", "#1b7f5c", "#7a7a7a", "#c98500", "#b5322e"


def new_figure(path: Path, height_inches: float) -> Figure:
    """Also checks `path`, so that a caller can fail before it spends time on what it will draw."""
    if path.suffix.lower() not in SUFFIXES:
        raise SettingError(f"the plot's name, {path}, should end in {', '.join(SUFFIXES)}")
    if not path.parent.is_dir():
        raise SettingError(f"cannot write {path}: there is no folder {path.parent}")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SettingError("a plot needs matplotlib: pip install 'greentrain[plot]'") from None
    return Figure(figsize=(12, height_inches), layout="constrained")


def save_figure(figure: Figure, title: str, path: Path) -> None:
    figure.suptitle(title, parse_math=False)
    with writing(path):
        figure.savefig(path, dpi=110)
