PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --compile-bytecode

WITHOUT_COMPOSER := fsspec hypothesis omegaconf psutil pydantic pytest torch-optimi==0.3.3 transformers typer xopen
KERNEL_TESTS ?= tests/kernels
CORE_TESTS ?= tests/config tests/model tests/convert tests/release/test_formats.py tests/runs/test_resume.py tests/runs/test_leaving.py
FAST_TESTS ?= tests/config tests/optim tests/model tests/data/test_line.py tests/data/test_batches.py tests/data/test_masking.py \
	tests/finetune/test_labels.py tests/finetune/test_scores.py tests/release/test_formats.py tests/release/test_surface.py

.PHONY: setup demo test test-fast test-gpu test-simulated-gpu test-lowest test-torch2.7 test-torch2.11 test-torch2.14 test-transformers4 lint format docs

setup: .venv/installed

# Composer pins torch 2.7, and runs on later releases once that pin is overridden. The build of torch is the one that
# fits this machine's driver and GPUs, unless TORCH_BUILD names another, such as cu126.
.venv/installed: pyproject.toml torch-overrides.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	torch=$$($(BIN)/python -m flexbert.system.driver $(TORCH_BUILD)) && \
		$(INSTALL) --python .venv $$torch --editable ".[dev]"
	touch $@

# A plain install, which gets torch 2.7. It also holds mosaicml-streaming, the tests' oracle for MDS, which needs
# transformers 4.
.venv-streaming/installed: .venv/installed
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-streaming
	$(INSTALL) --python .venv-streaming --editable ".[data]" mosaicml-streaming==0.13.0 "transformers==4.48.*" \
		hypothesis pytest pytest-xdist torch-optimi==0.3.3
	touch $@

# Building flash-attn takes a GPU and an hour, so the tests check our calls against its source.
.venv/flash-attn/downloaded: .venv/installed
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE $(BIN)/python -m pip download --quiet --no-deps --no-build-isolation \
		--dest $(@D) flash-attn==2.8.3.post2 flash-attn-4==4.0.0b43
	touch $@

# Triton's interpreter does not run on NumPy 2.4.
.venv-torch2.11/installed: .venv/installed
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D) "torch==2.11.*" "numpy<2.4" $(WITHOUT_COMPOSER)
	$(INSTALL) --python $(@D) --no-deps --editable .
	touch $@

# The lowest version of each dependency that pyproject.toml allows. uv links torch 2.7 from its cache.
.venv-lowest/installed: .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --python $(@D) --resolution lowest-direct --editable ".[data,mlflow,peft,plots,s3,tensorboard,wandb]"
	$(BIN)/uv pip install --python $(@D) hypothesis pytest
	touch $@

demo: setup
	$(BIN)/flexbert demo

test: setup .venv-streaming/installed .venv/flash-attn/downloaded
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-fast: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(FAST_TESTS)

test-gpu: setup
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'error: torch finds no GPU')"
	$(BIN)/pytest tests/kernels tests/model -m "not gpu"
	$(BIN)/pytest -m gpu

test-simulated-gpu: setup
	$(BIN)/python -m tests.simulated_gpu --count 2 $(BIN)/pytest -m gpu --numprocesses 2 --dist worksteal

test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest --disable-warnings tests/release/lowest_versions.py tests/config tests/system/test_outages.py

test-torch2.7: .venv-streaming/installed .venv/flash-attn/downloaded
	.venv-streaming/bin/pytest --numprocesses 2 --dist worksteal $(KERNEL_TESTS) $(CORE_TESTS)

test-torch2.11: .venv-torch2.11/installed
	.venv-torch2.11/bin/pytest tests/kernels tests/model

test-torch2.14: setup
	$(BIN)/pytest --numprocesses 2 $(CORE_TESTS)

test-transformers4: .venv-streaming/installed
	.venv-streaming/bin/pytest --numprocesses 2 $(CORE_TESTS)

docs: setup
	$(BIN)/python -m docs.reference
	$(BIN)/python -m tests.release.test_surface

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
