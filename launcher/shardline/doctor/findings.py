"""What a check found, and the report that the findings make."""

import textwrap
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any, Literal

VERSION = 1


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "problem"]
    """A problem would make training fail. With a warning it would be slow, or at risk."""
    check: str
    text: str
    fix: str = ""
    host: str = ""
    """Empty where it concerns all nodes together."""


def healthy(findings: list[Finding]) -> bool:
    return all(finding.level != "problem" for finding in findings)


def as_json(findings: list[Finding]) -> dict[str, Any]:
    return {"version": VERSION, "healthy": healthy(findings), "findings": list(map(asdict, findings))}


def as_text(findings: list[Finding]) -> str:
    """What several nodes say alike is said once, and of a passed check only the first node's figures."""
    nodes = {finding.host for finding in findings} - {""}
    groups: dict[tuple[str, str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        alone = finding.level != "ok" or not finding.host
        groups[finding.level, finding.check, finding.text if alone else ""].append(finding)
    lines = []
    for first, *others in groups.values():
        hosts = listing([finding.host for finding in (first, *others)])
        text = f"{hosts}: {first.text}" if first.host and len(nodes) > 1 else first.text
        label = "ok" if first.level == "ok" else first.level.upper()
        lines.append(f"{label:<8} {first.check:<15} {textwrap.indent(text, ' ' * 25).lstrip()}")
        if first.fix:
            lines.append(f"{'':<8} {'fix:':<15} {first.fix}")
    problems, warnings = (sum(key[0] == level for key in groups) for level in ("problem", "warning"))
    verdict = f"{problems} problem(s), {warnings} warning(s)." if problems or warnings else "All is well."
    return "\n".join([*lines, "", verdict])


def listing(names: list[str], most: int = 4) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
