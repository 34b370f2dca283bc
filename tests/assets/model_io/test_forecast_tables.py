import numpy as np
import polars as pl

from helpers.builders import build_assets, create_plugin_workspace
from purgeline.assets.model_io.forecast_tables import forecast_to_rows
from purgeline.ml.models.contract import Forecast, Task

THREAD_PROBE_SOURCE = """
import threading

@purgeline.model("thread-probe")
class ThreadProbe(purgeline.ArrayModel):
    def fit(self, fit, stop):
        self.state = {"nothing": np.zeros(1)}

    def predict(self, inputs):
        on_main = threading.current_thread() is threading.main_thread()
        return purgeline.Forecast(point=np.full((len(inputs), len(self.task.horizons)), 1.0 * on_main))
"""


def test_rows_are_unchanged_when_model_reuses_output_array():
    values = np.ones((3, 1))
    task = Task("return", "return", (1,), (0.5,), 96)
    rows = forecast_to_rows(pl.DataFrame({"row": range(3)}), Forecast(point=values), task, "mine")[0]
    values[:] = 2
    assert rows["point"].to_list() == [1, 1, 1]


def test_plugin_model_predicts_on_main_thread(tmp_path):
    build_assets(
        workspace := create_plugin_workspace(tmp_path, THREAD_PROBE_SOURCE, models=["thread-probe"]), "lab/predictions"
    )
    assert set(workspace.table("lab.predictions").filter(model="thread-probe")["point"]) == {1}
