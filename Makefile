PYTHON ?= python3
GPU_PYTHON ?= 3.12
BIN := .venv/bin
# pip compiles on one core, which is most of its time. Like pip, pass over files for other Pythons.
INSTALL := $(BIN)/pip install --quiet --no-compile -c constraints.txt -e
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib src || true
# By their name, or by their first line.
SHELL_SCRIPTS = $(sort $(shell git ls-files '*.sh'; \
	git grep -nIE '^.!/.*[/ ](ba|da)?sh\b' | sed -n 's/:1:.!.*//p'))

.PHONY: setup demo test test-full test-oldest gpu-wheels test-gpu bench-gpu lint bench result

setup: .venv/.installed
	@scripts/install-system bubblewrap git

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	@$(COMPILE)
	@touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) ".[dev,modal,wandb]"
	@$(COMPILE)
	@touch $@

demo: setup
	$(BIN)/patchgym demo --resume $(ARGS)

test: setup .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

test-full: setup .venv/.installed-dev
	$(INSTALL) ".[ray]" triton
	@$(COMPILE)
	scripts/install-system docker.io openssh-server openssh-client debootstrap chromium \
		docker-registry golang-go g++
	command -v npm >/dev/null || scripts/install-system npm
	$(BIN)/pytest -m "not gpu" $(ARGS)

# At the lower bound of every dependency, on the Python that GPU images ship.
test-oldest: setup
	$(BIN)/uv venv --quiet --allow-existing --python $(GPU_PYTHON) .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest --resolution lowest-direct -e .
	$(BIN)/uv pip install --quiet --python .venv-oldest hypothesis peft pytest pytest-asyncio tomli-w
	$(BIN)/uv pip install --quiet --python .venv-oldest --no-deps trl  # for its chat templates
	.venv-oldest/bin/pytest tests/models tests/learner tests/sampling tests/gpu $(ARGS)

# For a GPU machine without a network: what the next two need beside torch and transformers.
gpu-wheels: setup
	printf '%s\n' torch transformers huggingface-hub numpy safetensors pyyaml tqdm | \
		$(BIN)/uv pip install --quiet --target .deps --excludes - --constraints constraints.txt \
		--python-version $(GPU_PYTHON) --only-binary :all: peft psutil pydantic pytest pytest-asyncio

# These install nothing: they run with the Python that a GPU machine already has.
test-gpu:
	PYTHONPATH=$(CURDIR)/src:$(CURDIR)/.deps $(PYTHON) -m pytest -m gpu tests/gpu $(ARGS)

bench-gpu:
	@PYTHONPATH=$(CURDIR)/src:$(CURDIR)/.deps $(PYTHON) -m benchmarks.gpu $(or $(ARGS),qwen3-0.6b)

# Some of it: make bench ARGS="sampling sft"
bench: setup .venv/.installed-dev
	@$(BIN)/python -m benchmarks $(ARGS)

result: setup
	$(BIN)/python experiments/repair/run.py $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@scripts/install-system shellcheck git
	shellcheck $(SHELL_SCRIPTS)
