PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

TTNN ?= .ttnn
CORPUS ?= ../shared/corpus

.PHONY: demo ttnn vulkan eda test test-all corpus lint bench

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/installed-for-demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[hf]' torch==2.13.0
	touch $@

demo: $(VENV)/installed-for-demo
	$(BIN)/python examples/demo.py

# ttnn has no wheel for every Python, and needs NumPy 1, so it gets an environment of its own.
$(TTNN)/installed: pyproject.toml
	micromamba create --quiet --yes --prefix $(abspath $(TTNN)) --channel conda-forge python=3.12 pip pytorch-cpu 'numpy<2'
	$(TTNN)/bin/python -m pip install --quiet ttnn==0.81.1 --editable .
	touch $@

# From then on, the other targets also have real ttnn judge what is compiled for a card.
ttnn: $(TTNN)/installed

ifneq ($(wildcard $(TTNN)/installed),)
export TTNN_PYTHON ?= $(abspath $(TTNN))/bin/python
endif

# A Vulkan device that runs on the CPU, with Khronos's tools and grammar. Debian's lavapipe is too old.
.vulkan/installed:
	micromamba create --quiet --yes --prefix $(abspath .vulkan) --channel conda-forge 'mesa-lavapipe>=26' \
		libvulkan-loader vulkan-validation-layers spirv-tools spirv-headers
	touch $@

vulkan: .vulkan/installed

# Debian's Verilator and Yosys are too old.
.eda/installed:
	micromamba create --quiet --yes --prefix $(abspath .eda) --channel conda-forge 'verilator>=5.036' 'yosys>=0.50'
	touch $@

eda: .eda/installed

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2

# Runs whole what `test` samples.
test-all: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2 --whole

# FLAGS=--sample runs a fixed share of the files.
corpus: $(VENV)/installed
	PYTHONPATH=tests $(BIN)/python -m corpus $(CORPUS) $(FLAGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed
	$(BIN)/python benchmarks/six.py
