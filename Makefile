PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
# For the folders that a plain pytest leaves out.
APART := --override-ini addopts=--import-mode=importlib
DATA ?= data
GPT2 := openai-community/gpt2
CHAT := HuggingFaceTB/SmolLM2-360M-Instruct

.PHONY: demo test test-slow lint bench architectures test-engines test-install test-gpu test-browser

demo: .venv/.base
	$(BIN)/steerwrap extract --model $(CHAT) --prompt "Be extremely excited and enthusiastic." --out out/excited \
		--sample "Why is the sky blue?"
	$(BIN)/steerwrap extract --model $(GPT2) --texts docs/examples/fantasy.txt --layers 6 --out out/gpt2-fantasy
	$(BIN)/steerwrap generate --model $(GPT2) --vector out/gpt2-fantasy --max-new-tokens 32 "Yesterday I walked into town and"

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/accelerator $(APART) --numprocesses 2 -m 'not slow'

test-slow: .venv/.dev
	$(BIN)/pytest -m slow
	$(BIN)/pytest tests/accelerator $(APART) -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev .peers/.installed
	PYTHONPATH=.peers $(BIN)/pytest benchmarks/speed --benchmark-quiet --data $(DATA) $(BENCH)

# It needs Chromium or Chrome on the PATH.
test-browser: .venv/.dev
	$(BIN)/pytest tests/browser $(APART)

# Random weights, so nothing downloads. Without a GPU, everything skips.
test-gpu: .venv/.dev .peers/.installed
	PYTHONPATH=.peers $(BIN)/pytest tests/gpu
	PYTHONPATH=.peers $(BIN)/pytest benchmarks/speed/test_gpu.py --benchmark-quiet --figures benchmarks/results/gpu.json

architectures: .venv/.dev
	$(BIN)/python -m benchmarks.architectures

# Real engines on loopback. Each is installed apart from the project.
test-engines: .venv/.dev .peers/.installed .engines/llama.cpp/.installed .engines/vllm/.installed .engines/lm-eval/.installed
	PYTHONPATH=.peers $(BIN)/pytest tests/engines $(APART) $(ENGINES)

test-install: .venv/.dev
	$(BIN)/pytest tests/install $(APART)

.engines/llama.cpp/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.engines/llama.cpp --channel conda-forge 'llama.cpp=9222=cpu*'
	touch $@

# Apart, since it holds chardet back.
.engines/lm-eval/.installed: | .venv/.dev
	$(PIP) --no-deps --upgrade --target .engines/lm-eval lm-eval evaluate sacrebleu portalocker colorama lxml more-itertools tabulate
	touch $@

.engines/vllm/.installed: tests/engines/install_vllm.sh
	bash $< .engines/vllm
	touch $@

.venv/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.base
	$(PIP) --editable '.[dev]'
	touch $@

# Apart, and without their dependencies, since their pins would downgrade transformers.
.peers/.installed: | .venv/.dev
	$(PIP) --no-deps --upgrade --target .peers steering-vectors==0.12.2 repeng==0.4.0
	touch $@
