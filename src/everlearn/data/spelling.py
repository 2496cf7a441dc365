"""Class names that differ only in case, accents or separators."""

import re
import unicodedata
from collections.abc import Iterable

from everlearn.errors import DataError


def check_spellings(known_classes: Iterable[str], classes: Iterable[str], advice: str) -> None:
    """Raise DataError, ending in `advice`, if a new class is another spelling of any other."""
    known_classes = list(known_classes)
    spellings = {_normalize_spelling(name): name for name in known_classes}
    for name in sorted(set(classes) - set(known_classes)):
        if (other := spellings.setdefault(_normalize_spelling(name), name)) != name:
            raise DataError(
                f"The classes {name!r} and {other!r} differ only in spelling. Rename {name!r} to "
                f"{other!r} if they are one class, {advice}."
            )


def find_other_spelling(classes: Iterable[str], name: str) -> str | None:
    """Return the first of `classes` that `name` is a spelling of, or None."""
    spelling = _normalize_spelling(name)
    return next((other for other in classes if _normalize_spelling(other) == spelling), None)


def _normalize_spelling(name: str) -> str:
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name.strip()))
    # Single letters, such as a and A, or a and ä, can be two classes.
    return re.sub(r"(?<=\D)[\s_-]+(?=.)", "", plain.casefold()) if len(name) > 1 else name
