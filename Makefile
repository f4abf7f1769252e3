# Each target sets up all it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
WORKERS ?= 2
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
HAS_GPU := $(wildcard /dev/nvidiactl /dev/kfd)

.PHONY: demo setup quick test lint bench tuning faults ordinary installs tables clean

demo: $(VENV)/.runtime
	$(BIN)/greentrain demo $(ARGS)

setup: $(VENV)/.dev

quick: $(VENV)/.dev
	tests/offline $(BIN)/python -m pytest tests/unit $(ARGS)

# In the folders' order the short files come last, so all workers end together.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q greentrain exporters  # the tests start hundreds of processes
	tests/offline $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile \
		--no-loadscope-reorder $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.overhead $(ARGS)

tuning: $(VENV)/.dev
	$(BIN)/python -m benchmarks.tuning $(ARGS)

faults: $(VENV)/.dev
	tests/offline $(BIN)/python -m tests.jobs.faults.campaign $(ARGS)

ordinary: $(VENV)/.dev
	$(BIN)/python -m tests.simulated.ordinary 2000
	tests/offline $(BIN)/python -m tests.jobs.harness.ordinary 100

installs:
	$(PYTHON) -m tests.jobs.release.installs --torch "torch==$(TORCH)" $(ARGS)

tables: $(VENV)/.dev
	$(BIN)/python -m tools.tables

clean:
	rm -rf $(VENV) build dist

$(VENV)/pyvenv.cfg:
	@echo "Setting up $(VENV); this takes a few minutes, once."
	$(PYTHON) -m venv --upgrade-deps $(VENV)

# torch comes first. Without a GPU, its CPU build saves gigabytes, if pip's index offers that.
$(VENV)/.torch: | $(VENV)/pyvenv.cfg
	$(if $(HAS_GPU),,$(PIP) "torch==$(TORCH)+cpu" 2>/dev/null || )$(PIP) "torch==$(TORCH)"
	touch $@

$(VENV)/.runtime: $(VENV)/.torch pyproject.toml
	$(PIP) --editable ".[torch]"
	touch $@

$(VENV)/.tools: $(VENV)/.torch pyproject.toml
	$(PIP) --editable ".[dev]"
	touch $@ $(VENV)/.runtime

# These run beside pip's other work, so they import only the standard library.
$(VENV)/.releases: tests/standins/amdsmi_releases.py tests/jobs/integrations/releases.py \
		tests/jobs/exporters/front_end.py | $(VENV)/pyvenv.cfg
	$(BIN)/python -m tests.standins.amdsmi_releases
	$(BIN)/python -m tests.jobs.integrations.releases
	$(BIN)/python -m tests.jobs.exporters.front_end
	touch $@

$(VENV)/.dev: $(VENV)/.tools $(VENV)/.releases
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(PIP) --editable ".[bench]"
	touch $@
