PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test docs integration hardware lint clean

demo: .venv/.base
	@$(BIN)/python examples/demo.py

# The tests start a thousand processes, which must not each compile the package again. Some tests
# wait for a deadline, so even two cores have room for three workers.
test: .venv/.dev
	$(BIN)/python -m compileall -q gputopo tests/sim
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n 3 --dist loadgroup $(PYTEST_ARGS)

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

integration: .venv/.dev
	tests/integration/run $(BIN)/python -m pytest tests/integration $(PYTEST_ARGS)

hardware: .venv/.dev
	$(BIN)/python -m tests.capture hardware.json

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict gputopo
	$(BIN)/lint-imports

clean:
	rm -rf .venv build

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# The tests also run the oldest NVML binding that pyproject.toml allows, the old package that can
# shadow it, and an NVRTC from before the B300.
.venv/.dev: pyproject.toml Makefile | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --upgrade --target .venv/oldest nvidia-ml-py==12.535.77
	$(BIN)/python -m pip install --quiet --upgrade --target .venv/pynvml-11.4 pynvml==11.4.1
	$(BIN)/python -m pip install --quiet --upgrade --target .venv/pynvml-11.5 pynvml==11.5.3
	$(BIN)/python -m pip install --quiet --upgrade --target .venv/nvrtc-12.8 nvidia-cuda-nvrtc-cu12==12.8.93
	@touch $@ .venv/.base
