PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Two processes with a thread each. A file stays in one, which has its Slurm sandbox. Bytecode speeds up each command.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

.PHONY: install demo test quick lint gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt --editable .
	$(BIN)/python -m compileall -q launcher jobs
	touch $@

demo: install
	$(BIN)/python -m launcher job=distill

test: install
	$(PYTEST)

quick: install
	$(PYTEST) -m "not slow and not hub"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	shellcheck -x retorta $(wildcard launcher/*/*.sh) .ci/run tools/slurm-sandbox tests/node/fetch-guest

gpu: install
	$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU")'
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python -m benchmarks.speed --gpu --steps 20
