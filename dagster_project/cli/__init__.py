"""The `purgeline` command. Results go to standard output; progress and errors go to standard error."""

import atexit
import gc
import logging
import os
import sys

import typer

from purgeline.cli import demo, init, maintenance, results, run, services, serving, tracing
from purgeline.cli.options import WorkspaceOption
from purgeline.ml.errors import ModelError
from purgeline.supported_systems import require_supported_system
from purgeline.warehouse.errors import DataError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command_module in (demo, init, run, results, tracing, serving, maintenance, services):
    app.add_typer(command_module.app)


@app.callback()
def purgeline(workspace: WorkspaceOption = None) -> None:
    """From market bars to a forecast evaluation that can be trusted."""
    if workspace:
        os.environ["PURGELINE_WORKSPACE"] = str(workspace)


def _skip_final_collection() -> None:
    # Triton, which torch may load, reports every frozen object of its own as a leak.
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Run the CLI, reporting expected errors as a message and exit status 1, without a traceback."""
    # Imports allocate millions of long-lived objects. With the default threshold, scanning them for reference cycles
    # takes a quarter of a nightly run.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_collection)
    logger = logging.getLogger("purgeline")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        require_supported_system()
        app(prog_name="purgeline")
    except (DataError, ModelError, OSError) as error:
        from purgeline.assets.tracing.text_tree import escape_unprintable

        # The message may contain control characters from a symbol or a file name.
        sys.exit("Error: " + "\n".join(map(escape_unprintable, str(error).splitlines())))
