PYTHON ?= python3
# The release that the tests have run on. To take another: make serve TORCH=torch
TORCH ?= torch==2.14.1
TORCHVISION ?= torchvision==0.29.1
# With an NVIDIA GPU, `make serve` installs vLLM. To do without: make serve EXTRAS=
EXTRAS ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo vllm)
PYTEST = .venv-test/bin/pytest -n 2
SITE = import site; print(site.getsitepackages()[0])

export RAY_USAGE_STATS_ENABLED ?= 0
# With this set, hundreds of processes would each compile everything that they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve demo test-quick test test-extended test-all lint

serve: .venv/.installed
	.venv/bin/serve run serve_config.yaml

demo: .venv/.installed
	.venv/bin/python examples/demo.py

# The router, leases, pauses and the ingress, in one process.
test-quick: .venv-test/.installed
	$(PYTEST) tests/service -m 'not extended'

test: .venv-test/.installed
	$(PYTEST) --ignore tests/protocols -m 'not extended'

# What `test` leaves out: the other engines, the real clients and the slow tests.
test-extended: .venv-clients/.installed
	$(PYTEST) -m extended
	.venv-clients/bin/python -m pytest tests/protocols/own_env

test-all: test test-extended

# mypy reads the engines' own types, so it needs them installed.
lint: .venv-test/.extended
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

# vLLM names its own release of torch.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(if $(findstring vllm,$(EXTRAS)),,.venv/bin/pip install --quiet '$(TORCH)')
	.venv/bin/pip install --editable '.$(if $(EXTRAS),[$(EXTRAS)])'
	touch $@

# The tests have an environment of their own, since it may get a vLLM that is built for the CPU.
.venv-test/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/pip install --quiet --no-compile '$(TORCH)' '$(TORCHVISION)'
	.venv-test/bin/pip install --quiet --no-compile --editable '.[test]'
	touch $@

# That vLLM builds on x86-64 Linux only.
.venv-test/.extended: .venv-test/.installed scripts/build-vllm-cpu.sh scripts/vllm-cpu/*
	set -e; vllm=; \
	if [ "$$(uname -sm)" = "Linux x86_64" ]; then \
		vllm=$$(PATH="$(CURDIR)/.venv-test/bin:$$PATH" scripts/build-vllm-cpu.sh); \
	fi; \
	.venv-test/bin/pip install --quiet --no-compile '$(TORCH)' '$(TORCHVISION)' $${vllm:+"$$vllm"} --editable '.[dev,mlx-vision,quantized,tinygrad]'
	touch $@

# verifiers needs an older mcp than vLLM allows, and lm-eval an older dateutil than the others get.
# This environment holds only what differs, and finds the rest in the tests' own.
.venv-clients/.installed: .venv-test/.extended
	$(PYTHON) -m venv .venv-clients
	.venv-test/bin/python -c '$(SITE)' > "$$(.venv-clients/bin/python -c '$(SITE)')/tests.pth"
	.venv-clients/bin/pip install --quiet --no-compile --no-warn-conflicts verifiers==0.4.0 'lm-eval[api]==0.4.13'
	touch $@
