# Each target builds the virtual environment that it needs, once.
PYTHON ?= python3
PYTEST_ARGS ?= -q
SIDE_BY_SIDE = --numprocesses 2 --dist loadfile
# A lock serves as constraints, so a CPU build of torch brings no CUDA libraries. As variables they also bind builds.
install = PIP_CONSTRAINT=requirements/$(2).lock PIP_BUILD_CONSTRAINT=requirements/$(2).lock \
	$(1)/bin/python -m pip install --quiet --disable-pip-version-check
LOCK = .venv-lock/bin/uv pip compile --quiet --upgrade --universal --no-annotate --custom-compile-command "make lock" \
	pyproject.toml requirements/build.txt
# Without a device, the CUDA tests would all skip and look like a pass.
NEEDS_CUDA = .venv/bin/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No CUDA device found.')"
EMULATED = NEMO_DATASTEP_EMULATE_CUDA=1 PYTHONPATH=$(CURDIR)/tests/startup:$(CURDIR)/tests
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))

.PHONY: example finetune test test-gpu test-emulated test-nemo test-latest test-packaging lint bench lock

example: .venv/ready
	.venv/bin/python examples/train_gpt.py --pp 2 --cp 2

finetune: .venv/ready
	.venv/bin/python examples/finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data examples/chats.jsonl \
		--out tuned --steps 10 --lr 1e-4 --pp 2

test: .venv/ready
	.venv/bin/python -m pytest $(SIDE_BY_SIDE) $(PYTEST_ARGS)

test-gpu: .venv/ready
	$(NEEDS_CUDA)
	.venv/bin/python -m pytest -m cuda $(PYTEST_ARGS)

# The first command says so if g++ or the CPU build of torch is missing.
test-emulated: .venv/ready
	.venv/bin/python tests/emulated_cuda/building.py
	$(EMULATED) $(NEEDS_CUDA)
	$(EMULATED) .venv/bin/python -m pytest -m cuda $(SIDE_BY_SIDE) $(PYTEST_ARGS)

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

# Takes the newest releases that pyproject.toml and requirements/*.txt allow. Run .ci/run afterwards.
lock:
	$(PYTHON) -m venv .venv-lock
	.venv-lock/bin/python -m pip install --quiet --disable-pip-version-check uv
	$(LOCK) --python-version 3.11 --extra test --extra lint requirements/main.txt requirements/no-deps.txt \
		-o requirements/main.lock
	$(LOCK) --python-version 3.12 --extra test requirements/latest.txt requirements/no-deps.txt \
		-o requirements/latest.lock
	$(LOCK) --python-version 3.11 requirements/nemo.txt requirements/nemo-no-deps.txt -o requirements/nemo.lock

.venv/ready: pyproject.toml requirements/main.lock
	$(PYTHON) -m venv .venv
	$(call install,.venv,main) -e ".[test,lint]"
	$(call install,.venv,main) --no-deps -r requirements/no-deps.txt
	touch $@

.venv-nemo/ready: pyproject.toml requirements/nemo.lock
	$(PYTHON) -m venv .venv-nemo
	$(call install,.venv-nemo,nemo) -r requirements/nemo.txt -e .
	$(call install,.venv-nemo,nemo) --no-deps -r requirements/nemo-no-deps.txt
	touch $@

# conda-forge has both Python 3.12 and a small CPU build of torch; without it, python3.12 must be on PATH.
.venv-latest/ready: pyproject.toml requirements/latest.lock
	test -x .venv-latest/bin/python || $(if $(CONDA),$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv-latest \
		--override-channels --channel conda-forge python=3.12 pytorch-cpu=2.13.0 pip,python3.12 -m venv .venv-latest)
	$(call install,.venv-latest,latest) -e ".[test]"
	$(call install,.venv-latest,latest) --no-deps -r requirements/no-deps.txt
	touch $@
