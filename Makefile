PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Processes with a thread each. A file stays in one, which has its Slurm sandbox. Bytecode speeds up each command.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/python -m pytest --dist=loadfile --no-loadscope-reorder
STAND_IN := PYTHONDONTWRITEBYTECODE= tools/cuda-stand-in/run

.PHONY: install demo test quick lint sites gpu cuda cuda-quick

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt --editable .
	$(BIN)/python -m compileall -q launcher retorta_ml jobs
	touch $@

demo: install
	$(BIN)/python -m launcher job=distill name=demo job.teacher=google/flan-t5-base job.student=google-t5/t5-small \
		data.train=examples/demo/labelled.csv data.unlabeled=examples/demo/questions.txt \
		data.valid=examples/demo/valid.csv data.test=examples/demo/test.csv job.baseline=true refit.mode=never
	$(BIN)/python -m launcher clean demo --yes

# Four keep two cores busy, as a test on Slurm mostly waits.
test: install
	$(PYTEST) --numprocesses=4

quick: install
	$(PYTEST) --numprocesses=2 -m "not slow and not hub"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	shellcheck -x retorta $(wildcard launcher/*/*.sh) .ci/run tests/node/fetch-guest \
		tools/slurm-sandbox tools/newer-slurm tools/nfs-guest tools/gpu-suite tools/pack-for-gpu tools/cuda-stand-in/run

# As root: NFS 3 and 4.2 from two clients, and the Slurm tests on Slurm 24.11.
sites: install
	$(PYTEST) -m qemu tests/sites
	tools/newer-slurm install
	PATH="$(CURDIR)/$(BIN):$$PATH" tools/newer-slurm -- env OMP_NUM_THREADS=1 python -m pytest -p no:cacheprovider \
		--dist=loadfile --numprocesses=4 -m "slurm and not hub" --ignore tests/sites/test_images.py tests/sites tests/slurm tests/recovery \
		tests/promises tests/cluster/test_other_site.py tests/cluster/test_doctor.py

# Not after `install`: a machine with a card may have no network.
gpu:
	tools/gpu-suite

cuda: install
	$(STAND_IN) -m pytest -m gpu --deselect tests/training/test_gpu_ranks.py
	STAND_IN_GPUS=2 $(STAND_IN) -m pytest tests/training/test_gpu_ranks.py
	$(STAND_IN) -m benchmarks.gpu_speed --sides retorta
	$(STAND_IN) -m benchmarks.gpu_memory --layers 6 ^compiled
	$(STAND_IN) -m benchmarks.gpu_memory --layers 6 compiled Qwen

cuda-quick: install
	$(STAND_IN) -m pytest -m gpu tests/training -k "main_job or float64 or one_call or allocator or gpu_once"
	$(STAND_IN) -m benchmarks.gpu_memory --layers 3 Qwen ^compiled ^teacher,
