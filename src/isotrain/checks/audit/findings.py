"""The audit's results: one finding for each check."""

from dataclasses import dataclass
from typing import Any, Literal

Verdict = Literal["passed", "fault", "not checked"]


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    reason: str
    """The key of a message template in `messages.py`. `facts` fills in the template."""
    facts: dict[str, Any]


@dataclass(frozen=True)
class Report:
    script: str
    workers: int
    findings: dict[str, Finding]
    """Keyed by the name of the check."""

    @property
    def faults(self) -> list[str]:
        return [found.reason for found in self.findings.values() if found.verdict == "fault"]


def passed(reason: str, **facts: Any) -> Finding:
    return Finding("passed", reason, facts)


def fault(reason: str, **facts: Any) -> Finding:
    return Finding("fault", reason, facts)


def not_checked(reason: str, **facts: Any) -> Finding:
    return Finding("not checked", reason, facts)
