PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test clients gpu conda lint soak faults cluster bench long simulate sketch model_repository

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# Only diffusers' OmniGen pipeline, our reference, needs torchvision. See omni_backend/bench/reference.py.
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/reference torchvision==0.28.0
	touch $@

demo: install
	$(BIN)/omni generate "a red circle on the left" --output demo.png

# Two workers, with one thread each: see tests/conftest.py.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadgroup

# Stock clients, in an environment of their own. It rewrites the requests in tests/clients that `test` replays.
clients: install
	$(PYTHON) -m venv .clients
	.clients/bin/pip install --quiet --constraint constraints.txt --requirement tests/clients/requirements.txt
	$(BIN)/pytest -m long -s tests/e2e/test_clients.py

# With a GPU, these run on it, and not in the interpreter.
GPU_TESTS := tests/gpu tests/ops/test_kernels.py tests/ops/test_weights.py tests/worker/test_sampler.py \
	tests/worker/test_overlap.py tests/models/test_fp8.py tests/attention tests/worker/test_graphs.py \
	tests/layers/test_launches.py tests/layers/test_triton_kernels.py tests/e2e/test_triton_kernels.py

gpu: install
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make gpu: torch sees no GPU")'
	$(BIN)/omni doctor
	$(BIN)/pytest $(GPU_TESTS)
	$(BIN)/omni bench gpu

# Python 3.12 and torch from conda-forge, as a user installs the package there. It needs micromamba.
conda:
	test -d .conda || micromamba create --quiet --yes --prefix ./.conda --channel conda-forge python=3.12 pip pytorch-cpu=2.13 'numpy<2'
	.conda/bin/pip install --quiet --constraint constraints.txt . pytest pytest-timeout
	OMP_NUM_THREADS=1 .conda/bin/pytest --noconftest -m long tests/e2e/test_conda.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: install
	$(BIN)/pytest -m long -s tests/e2e/test_soak.py

faults: install
	$(BIN)/pytest -m long -s $(addprefix tests/e2e/test_,workers.py reload.py ranks.py recovery.py pressure.py)

cluster: install
	$(BIN)/pytest -m long -s tests/e2e/test_cluster.py

bench: install
	for suite in image text host speech handoff overhead gateway replicas scheduler overload scaling quality; do $(BIN)/omni bench $$suite || exit; done
	$(BIN)/omni bench load --plot docs/latency.svg

long: install
	$(BIN)/pytest -m long

simulate: install
	$(BIN)/python -m tests.simulation.schedules --count 100000

sketch: install
	$(BIN)/python -m training.train_sketch omni_backend/models/sketch/weights.safetensors

model_repository: install
	$(BIN)/omni export image --output model_repository
