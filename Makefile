PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
MEMBERS := $(patsubst %/pyproject.toml,%,$(wildcard areno-*/pyproject.toml))
# What `pip install .` adds to the members' own needs.
EXTRAS := datasets httpx math-verify openai
KERNELS := areno-kernels/setup.py $(wildcard areno-kernels/src/areno_kernels/cpu/csrc/*)
GPU_PYTHON ?= $(BIN)/python
DATA ?= ../shared/data
NULL_GPU_WORK ?= build/null-gpu
# The models are tiny, so cores are better spent on files than on threads.
# A restarted worker would run a test that hangs again.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
	--max-worker-restart 0
# The scripts import tests/helpers.
SCRIPT := PYTHONPATH=$(CURDIR)/tests $(BIN)/python tests/scripts

export HF_HUB_DISABLE_TELEMETRY := 1
# Tests start hundreds of processes, and each would compile the editable sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint docs fuzz sweep dist-check gpu-check null-gpu gpu-dry-check install dev browser toolchains
.PHONY: bench bench-decode bench-growth bench-gap bench-offline bench-result bench-serve bench-drafts bench-adapters bench-quantized bench-fallback bench-fairness bench-agents bench-scale bench-online bench-host

demo: install
	$(BIN)/areno run examples/quickstart.toml $(ARGS)

test: .venv/.dev
	$(PYTEST) -m "not slow" -o faulthandler_timeout=600 $(ARGS)

test-slow: .venv/.clients
	$(PYTEST) -m slow $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites docs/flags.md and the charts.
docs: .venv/.dev
	$(BIN)/python docs/generate.py
	$(BIN)/python docs/chart.py

# Fuzzes each of our parsers for three minutes. It needs `pip install atheris`.
fuzz: .venv/.dev
	for target in tool_calls replies tables reward_specs request_bodies; do \
		$(SCRIPT)/fuzz.py $$target $(ARGS) || exit 1; done

# Tries every architecture of transformers at a tiny size, and rewrites the table in docs/models.md.
sweep: .venv/.dev
	$(SCRIPT)/sweep_models.py $(ARGS)

# Installs the last commit in new environments, in each way that a user may.
dist-check: .venv/.dev
	$(SCRIPT)/dist_check.py $(ARGS)

# It installs nothing, so it needs no network: run `make dev` first, or give GPU_PYTHON.
gpu-check:
	@$(GPU_PYTHON) -c "import torch; assert torch.cuda.is_available()" 2>/dev/null \
		|| { echo "$(GPU_PYTHON) has no torch that sees a GPU. Try make gpu-dry-check."; exit 1; }
	$(GPU_PYTHON) benchmarks/gpu_check.py $(ARGS)

# Runs the commands on a CUDA build of torch over a stub driver. Both go into NULL_GPU_WORK.
null-gpu: .venv/.dev
	NULL_GPU_WORK=$(NULL_GPU_WORK) OMP_NUM_THREADS=1 $(BIN)/pytest tests/null_gpu $(ARGS)

# With no GPU: the null GPU, the values of whole runs in Triton's interpreter, a compile of the
# kernels for every chip, and what gpu-check does, at tiny sizes.
gpu-dry-check: null-gpu
	$(BIN)/pytest tests/kernels/gpu/whole_runs.py
	$(SCRIPT)/compile_kernels.py $(DATA)/configs
	$(BIN)/python benchmarks/gpu_check.py --tiny --output build/gpu-check.json

bench: .venv/.dev
	$(BIN)/python benchmarks/grpo.py $(DATA)/gsm8k/train.jsonl $(ARGS)

bench-decode: .venv/.dev
	$(BIN)/python benchmarks/decode.py $(ARGS)

bench-growth: .venv/.dev
	$(BIN)/python benchmarks/growth.py

bench-gap: .venv/.dev
	$(BIN)/python benchmarks/gap.py $(ARGS)

bench-offline: .venv/.dev
	$(BIN)/python benchmarks/offline.py sft $(DATA)/sft/glaive_toolcall_en_demo.json $(ARGS)
	$(BIN)/python benchmarks/offline.py dpo $(DATA)/preference/dpo_en_demo.json $(ARGS)
	$(BIN)/python benchmarks/offline.py sft $(DATA)/gsm8k/train.jsonl --lora $(ARGS)

bench-result: .venv/.dev
	$(BIN)/python benchmarks/time_to_result.py $(ARGS)

bench-serve: .venv/.dev
	$(BIN)/python benchmarks/serve.py $(ARGS)

bench-drafts: .venv/.dev
	$(BIN)/python benchmarks/drafts.py $(DATA)/gsm8k/test.jsonl $(ARGS)

bench-adapters: .venv/.dev
	$(BIN)/python benchmarks/adapters.py $(ARGS)

bench-quantized: .venv/.dev
	$(BIN)/python benchmarks/quantized_error.py $(DATA)/gsm8k/test.jsonl $(ARGS)
	$(BIN)/python benchmarks/quantized.py --loss $(DATA)/gsm8k/test.jsonl --shape $(DATA)/configs/Meta-Llama-3.1-8B.json

bench-fallback: .venv/.dev
	$(BIN)/python benchmarks/fallback.py --gsm8k $(DATA)/gsm8k/train.jsonl --pictures $(ARGS)

bench-fairness: .venv/.dev
	$(BIN)/python benchmarks/fairness.py

bench-agents: .venv/.dev
	$(BIN)/python benchmarks/agents.py

bench-online: .venv/.dev
	$(BIN)/python benchmarks/online.py $(ARGS)

bench-host: .venv/.dev
	$(BIN)/python benchmarks/host.py $(ARGS)

bench-scale: .venv/.dev
	$(BIN)/python benchmarks/staleness.py $(ARGS)
	$(BIN)/python benchmarks/rank_memory.py
	PYTHONPATH=tests $(BIN)/python benchmarks/replicas.py
	$(BIN)/python benchmarks/layouts.py

install: .venv/.installed
dev: .venv/.dev

# The report's tests drive Chromium. Where it cannot be installed, they skip.
browser:
	@command -v chromium >/dev/null || [ "$$(id -u)" != 0 ] || ! command -v apt-get >/dev/null \
		|| { apt-get update -qq && apt-get install -y -qq chromium >/dev/null; }

# The slow suite builds the kernels with clang and for Arm, and makes network namespaces. Where the
# tools cannot be installed, it skips.
toolchains:
	@[ "$$(id -u)" != 0 ] || ! command -v apt-get >/dev/null || [ "$$(uname -m)" != x86_64 ] \
		|| { apt-get update -qq \
			&& apt-get install -y -qq clang libomp-dev g++-aarch64-linux-gnu qemu-user iproute2 >/dev/null; }

# Dependency groups need pip 25.1.
.venv/.pip:
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	touch $@

.venv/.installed: .venv/.pip constraints.txt $(MEMBERS:=/pyproject.toml) $(KERNELS)
	$(INSTALL) torch
	$(INSTALL) $(addprefix --editable ./,$(MEMBERS)) $(EXTRAS)
	touch $@

# torchvision is kept off the path: see tests/scripts/processor_oracle.py.
.venv/.dev: .venv/.installed pyproject.toml
	$(INSTALL) --group dev
	$(INSTALL) --no-deps --upgrade --target .venv/oracle torchvision==0.28.0
	touch $@

.venv/.clients: .venv/.dev
	$(INSTALL) --group clients
	touch $@
