"""The report of an audit."""

from pathlib import Path

from everlearn.data.types import DataSource
from everlearn.reports.page import make_thumbnail_uris, write_page
from everlearn.results import Audit

MAX_SUSPECTS, MAX_GROUPS, MAX_COPIES = 200, 50, 6


def write_audit_report(audit: Audit, source: DataSource, file: Path) -> None:
    """Write a page with the first suspects and groups of copies of `audit`, from `source`."""
    suspects = audit.suspected_label_errors[:MAX_SUSPECTS]
    groups = [paths[:MAX_COPIES] for paths in audit.duplicates[:MAX_GROUPS]]
    shown = {suspect.path for suspect in suspects}.union(*groups)
    splits = filter(None, [source.list_split("train"), source.list_split("val")])
    examples = {
        each.location: each for split in splits for each in split.examples if each.location in shown
    }
    write_page(
        file,
        "audit.html",
        title=source.name,
        audit=audit,
        suspects=suspects,
        groups=groups,
        labels={location: example.label for location, example in examples.items()},
        thumbnails=make_thumbnail_uris(examples.values()),
    )
