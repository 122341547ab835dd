PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
MEMBERS := $(patsubst %/pyproject.toml,%,$(wildcard areno-*/pyproject.toml))
KERNELS := areno-kernels/setup.py $(wildcard areno-kernels/src/areno_kernels/csrc/*)
GSM8K ?= ../shared/data/gsm8k/train.jsonl

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test lint bench install

demo: install
	$(BIN)/areno run examples/quickstart.toml $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python benchmarks/grpo.py $(GSM8K) $(ARGS)

install: .venv/.installed

# Dependency groups need pip 25.1.
.venv/.pip:
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	touch $@

.venv/.installed: .venv/.pip constraints.txt $(MEMBERS:=/pyproject.toml) $(KERNELS)
	$(INSTALL) torch
	$(INSTALL) $(addprefix --editable ./,$(MEMBERS))
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.installed pyproject.toml
	$(INSTALL) --group $*
	touch $@
