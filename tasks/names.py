"""Names and marks, however a label file spells them."""

from __future__ import annotations

import unicodedata


def plain(name: str) -> str:
    """macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def is_true(mark: object) -> bool:
    """Converters and spreadsheets write a mark as text or as a number too."""
    return str(mark).strip().lower() in ("true", "1", "1.0")
