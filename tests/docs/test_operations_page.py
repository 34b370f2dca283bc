import re
from pathlib import Path

from helpers.builders import configure_workspace
from purgeline.workspace.graph import WorkspaceGraph

PAGE = (Path(__file__).parents[2] / "docs/operations.md").read_text(encoding="utf-8")
RECIPES = ("quantile-lab", "minute-direction", "intraday-paths")


def parse_check_names(heading):
    rows = re.findall(r"^\| (`.+?`) \|", PAGE.partition(heading)[2].partition("\n##")[0], re.MULTILINE)
    return {name for row in rows for name in re.findall(r"`(\w+)`", row)}


def test_operations_page_lists_every_check_as_blocking_or_warning(tmp_path):
    table_files = dict.fromkeys(("files", "funding", "actions", "instruments"), "data.csv")
    studies = {f"s{index}": {"recipe": recipe, "dataset": "d"} for index, recipe in enumerate(RECIPES)}
    configure_workspace(
        tmp_path, datasets={"d": table_files | {"interval": "1m"}}, studies=studies, schedule={"refit": "7d"}
    )
    checks = [check for step in WorkspaceGraph(tmp_path).steps for check in step.get_checks()]
    assert parse_check_names("### Checks that block") == {check.name for check in checks if check.blocking} | {"fitted"}
    assert parse_check_names("### Checks that warn") == {check.name for check in checks if not check.blocking}
