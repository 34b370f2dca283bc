import subprocess
import sys

# The user's script has no main guard and imports torch, which the worker must not inherit.
SCRIPT = """
import sys
import numpy as np
import torch
from purgeline.ml import openmp
from purgeline.ml.models.boosting import BoostingParams, train_boosters

features = np.random.default_rng(0).normal(size=(2000, 3))
rows = features, features[:, 0]

def fit_and_predict():
    (booster,) = train_boosters(BoostingParams(n_estimators=5), [{"objective": "l2"}], rows, rows, seed=0)
    return booster.predict(features), booster.compute_gains()

openmp.ISOLATES_LIGHTGBM = True
isolated, gains = fit_and_predict()
assert gains.argmax() == 0 and np.corrcoef(isolated, features[:, 0])[0, 1] > 0.8
assert "lightgbm" not in sys.modules
worker_modules = openmp.call_without_torch(lambda: set(sys.modules))
assert "lightgbm" in worker_modules and "torch" not in worker_modules

if sys.platform != "darwin":
    openmp.ISOLATES_LIGHTGBM = False
    assert (fit_and_predict()[0] == isolated).all()
"""


def test_isolated_lightgbm_shares_no_process_with_torch_and_gives_the_same_forecasts(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True)
