"""The result of a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunResult:
    """The asset keys that a run `built` or changed, and those that it `reused` because they were up to date."""

    built: list[str]
    reused: list[str]
