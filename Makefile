PYTHON ?= python3
BIN := .venv/bin
# uv finds or downloads the Python in .python-version. If it is not installed, a copy goes into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --compile-bytecode --python .venv --constraint constraints.txt
export UV_SYSTEM_CERTS ?= true

.PHONY: install setup demo ui test test-slow peers lint tree

# Purgeline alone, and with the development tools.
install: .venv/.runtime
setup: .venv/.dev

# From /, since a version manager may refuse to run python3 beside a .python-version that it does not have.
.uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet uv

.venv/pyvenv.cfg: .python-version | $(filter .uv/%,$(UV))
	@$(UV) venv --quiet --clear --seed .venv || { echo "Purgeline needs Python 3.14: install it from python.org or with your package manager, then run make again." >&2; exit 1; }

# On Linux, the default torch brings gigabytes of CUDA libraries. Without an NVIDIA driver, its CPU build is tried first.
.venv/.runtime: .venv/pyvenv.cfg pyproject.toml constraints.txt
	@[ "$$(uname)" != Linux ] || command -v nvidia-smi >/dev/null \
		|| UV_HTTP_RETRIES=0 $(INSTALL) --torch-backend cpu torch 2>/dev/null \
		|| echo "The CPU build of torch cannot be downloaded, so the default build is installed."
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.runtime
	$(INSTALL) --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/purgeline demo demo

ui: install
	$(BIN)/purgeline ui --workspace demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: setup
	$(BIN)/pytest -m slow

# The benchmarks' peers that cannot share our environment. Qlib has no build for a Python after 3.12.
peers: | $(filter .uv/%,$(UV))
	$(UV) venv --clear --python 3.12 .peers/qlib
	$(UV) pip install --python .peers/qlib pyqlib==0.9.7 pyarrow
	$(UV) venv --clear --python 3.12 .peers/neuralforecast
	$(UV) pip install --python .peers/neuralforecast neuralforecast==3.3.0 $$(grep ^torch== constraints.txt)

lint: setup tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.tree $(BIN)/lint-imports

# Symlinks shaped like the installed package, for mypy, editors and the import check.
tree:
	rm -rf .tree && mkdir -p .tree/purgeline
	cd .tree/purgeline && ln -s ../../dagster_project/[a-z]* ../../dagster_project/__*.py \
		../../assets ../../resources ../../warehouse ../../ml .
