"""The data files of installed packages. None is imported: importing CodeCarbon starts NVML."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path


def package_text(package: str, pattern: str) -> str:
    """Of several files that match, the newest year's."""
    try:
        folder = Path(str(metadata.distribution(package).locate_file(package)))
        return max(folder.glob(pattern)).read_text(encoding="utf-8-sig")
    except (metadata.PackageNotFoundError, ValueError):
        fix = "pip install --editable '.[codecarbon]'"
        raise SystemExit(f"No {package}/{pattern} is installed. Run: {fix}") from None
