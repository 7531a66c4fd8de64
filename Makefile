# Each target builds the virtual environment that it needs, once.
PYTHON ?= python3
PYTEST_ARGS ?= -q
SIDE_BY_SIDE = --numprocesses 2 --dist loadfile
PIP = -m pip install --quiet --disable-pip-version-check
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

.PHONY: example finetune test test-gpu test-nemo test-latest test-packaging lint bench

example: .venv/ready
	.venv/bin/python examples/train_gpt.py --pp 2 --cp 2

finetune: .venv/ready
	.venv/bin/python examples/finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data examples/chats.jsonl \
		--out tuned --steps 10 --lr 1e-4 --pp 2

test: .venv/ready
	.venv/bin/python -m pytest $(SIDE_BY_SIDE) $(PYTEST_ARGS)

# Fails without a GPU, where the tests would all skip and look like a pass.
test-gpu: .venv/ready
	.venv/bin/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No CUDA device found.')"
	.venv/bin/python -m pytest -m cuda $(PYTEST_ARGS)

test-nemo: .venv-nemo/ready
	.venv-nemo/bin/python -m pytest tests/with_nemo \
		tests/running/test_filler.py::test_a_filler_changes_no_loss_gradient_or_expert_bias $(PYTEST_ARGS)

test-latest: .venv-latest/ready
	.venv-latest/bin/python -m pytest $(SIDE_BY_SIDE) $(PYTEST_ARGS)

test-packaging: .venv/ready
	.venv/bin/python -m pytest tests/installs $(PYTEST_ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/ready
	.venv/bin/python -m benchmarks

.venv/ready: pyproject.toml requirements/constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) -c requirements/constraints.txt -e ".[test,lint]"
	.venv/bin/python $(PIP) --no-deps litdata
	touch $@

# The last two would bring torchvision, which does not import beside a CPU build of torch.
.venv-nemo/ready: pyproject.toml requirements/nemo.txt
	$(PYTHON) -m venv .venv-nemo
	.venv-nemo/bin/python $(PIP) -r requirements/nemo.txt -e . pytest pytest-timeout hypothesis
	.venv-nemo/bin/python $(PIP) --no-deps nvidia-modelopt==0.37.0 torchprofile
	touch $@

# conda-forge has both Python 3.12 and a small CPU build of torch; without it, python3.12 must be on PATH.
.venv-latest/ready: pyproject.toml requirements/latest.txt
	test -x .venv-latest/bin/python || $(if $(CONDA),$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv-latest \
		--override-channels --channel conda-forge python=3.12 pytorch-cpu=2.13.0 pip,python3.12 -m venv .venv-latest)
	.venv-latest/bin/python $(PIP) -c requirements/latest.txt -e ".[test]"
	.venv-latest/bin/python $(PIP) --no-deps litdata
	touch $@
