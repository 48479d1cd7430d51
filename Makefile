PYTHON ?= python3
# The release that the tests have run on. To take another: make serve TORCH=torch
TORCH ?= torch==2.13.0

export RAY_USAGE_STATS_ENABLED ?= 0

.PHONY: serve demo test lint

serve: .venv/.installed
	.venv/bin/serve run serve_config.yaml

demo: .venv/.installed
	.venv/bin/python examples/demo.py

test: .venv-test/.installed
	.venv-test/bin/pytest -n 2

lint: .venv-test/.installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet '$(TORCH)'
	.venv/bin/pip install --quiet --editable .
	touch $@

# Apart from .venv, since it gets a vLLM that is built for the CPU. That builds on x86-64 Linux only.
.venv-test/.installed: pyproject.toml scripts/build-vllm-cpu.sh
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/pip install --quiet '$(TORCH)'
	set -e; vllm=; \
	if [ "$$(uname -sm)" = "Linux x86_64" ]; then \
		vllm=$$(PATH="$(CURDIR)/.venv-test/bin:$$PATH" scripts/build-vllm-cpu.sh); \
	fi; \
	.venv-test/bin/pip install --quiet --no-compile '$(TORCH)' $${vllm:+"$$vllm"} --editable '.[dev,mlx-vision,quantized,tinygrad]'
	touch $@
