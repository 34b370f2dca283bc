"""Generate features.md from the built-in feature sets: `python docs/write_features.py`."""

from collections.abc import Iterator
from pathlib import Path

from purgeline.warehouse.calendars.calendar import ContinuousCalendar
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.features.registry import FEATURE_SETS
from purgeline.warehouse.timestamps import MINUTE

PAGE_PATH = Path(__file__).with_name("features.md")
INTRODUCTION = """\
# Features

<!-- Written by `python docs/write_features.py`. Change the features or that script, not this page. -->

A study or a model names sets, or single features, under `features:`, `extra_features:` and `without:`.

```yaml
models:
  - {name: with-flow, type: lightgbm, extra_features: [order-flow], without: [session_weekday]}
```

- Every value is computed from data known at its origin. The lookback is how many bars it reads, up to and
  including the one that closes at the origin.
- Windows count calendar slots, so a missing bar leaves a gap. A mean is over the bars present, and is null if
  under half of them are. Any other undefined value, such as a ratio to zero volume, is null too.
- The tables are for one-minute bars on the 24/7 calendar. A name that ends in a duration keeps its window in bars and
  changes with the interval: `return_60m` is `return_60h` on hourly bars and `return_300m` on five-minute bars.
  `half-hour-return` keeps its duration, and is one bar where bars are longer.
- The `path-` sets count their windows in bars, whatever the interval: 390 are a session of New York minutes.
- `order-flow` is null unless the bars carry `taker_buy_volume`, `trades` and `quote_volume`.
- The leader (reference symbol) of `cross-asset` is the study's `leader:`. By default it is the first symbol by name
  that starts with BTC, XBT or SPY, or else the first by name.
"""


def render_page() -> str:
    """Return the Markdown text of features.md."""
    sets = {
        name: {feature.name: feature for feature in build_set(ContinuousCalendar(MINUTE))}
        for name, build_set in FEATURE_SETS.items()
    }
    return "\n".join([INTRODUCTION, *(line for name in sets for line in _render_section(name, sets))])


def _render_section(name: str, sets: dict[str, dict[str, Feature]]) -> Iterator[str]:
    """Yield the lines for the feature set `name`. A set that extends an earlier one lists only its additions."""
    features = sets[name]
    earlier = list(sets)[: list(sets).index(name)]
    subsets = [other for other in earlier if len(sets[other]) > 1 and sets[other].keys() < features.keys()]
    base = max(subsets, key=lambda other: len(sets[other]), default="")
    yield f"## `{name}`\n"
    yield f"{len(features)} feature{'s' if len(features) > 1 else ''}" + (
        f": those of `{base}`, and these.\n" if base else ".\n"
    )
    yield "| Feature | Definition | Unit | Lookback |\n|---|---|---|---:|"
    for feature in features.values():
        if feature.name not in sets.get(base, ()):
            definition = feature.definition.replace("|", r"\|")
            yield f"| `{feature.name}` | {definition} | {feature.unit} | {feature.lookback} |"
    yield ""


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
