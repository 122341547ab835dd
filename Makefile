PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
MEMBERS := $(patsubst %/pyproject.toml,%,$(wildcard areno-*/pyproject.toml))
KERNELS := areno-kernels/setup.py $(wildcard areno-kernels/src/areno_kernels/csrc/*)
DATA ?= ../shared/data

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test lint bench bench-offline bench-serve bench-agents bench-scale install browser

demo: install
	$(BIN)/areno run examples/quickstart.toml $(ARGS)

# The models are tiny, so cores are better spent on files than on threads.
test: .venv/.dev browser
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python benchmarks/grpo.py $(DATA)/gsm8k/train.jsonl $(ARGS)

bench-offline: .venv/.dev
	$(BIN)/python benchmarks/offline.py sft $(DATA)/sft/glaive_toolcall_en_demo.json $(ARGS)
	$(BIN)/python benchmarks/offline.py dpo $(DATA)/preference/dpo_en_demo.json $(ARGS)

bench-serve: .venv/.dev
	$(BIN)/python benchmarks/serve.py $(ARGS)

bench-agents: .venv/.dev
	$(BIN)/python benchmarks/agents.py

bench-scale: .venv/.dev
	$(BIN)/python benchmarks/staleness.py $(ARGS)
	$(BIN)/python benchmarks/rank_memory.py

install: .venv/.installed

# The report's tests drive Chromium. Where it cannot be installed, they skip.
browser:
	@command -v chromium >/dev/null || [ "$$(id -u)" != 0 ] || ! command -v apt-get >/dev/null \
		|| { apt-get update -qq && apt-get install -y -qq chromium >/dev/null; }

# Dependency groups need pip 25.1.
.venv/.pip:
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	touch $@

.venv/.installed: .venv/.pip constraints.txt $(MEMBERS:=/pyproject.toml) $(KERNELS)
	$(INSTALL) torch
	$(INSTALL) $(addprefix --editable ./,$(MEMBERS))
	touch $@

.venv/.dev: .venv/.installed pyproject.toml
	$(INSTALL) --group dev
	touch $@
