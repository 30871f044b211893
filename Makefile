# Each target sets up what it needs in .venv, so any of them can be the first.

PYTHON ?= python3
VENV ?= .venv
# More arguments for pytest or for `drgrpo train`, as in: make test ARGS="-k rewards"
ARGS ?=
# The release that test-transformers tries, as in: make test-transformers TRANSFORMERS=5.17
TRANSFORMERS ?= newest

TORCH := torch==2.13.0
UV := uv==0.13.15
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# The system's certificates are the ones that a proxy or a mirror is signed with.
INSTALL := $(BIN)/uv pip install --system-certs
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
OTHER := $(VENV)/transformers-$(TRANSFORMERS)
OLDEST_CUTEDSL := $(abspath $(VENV))/oldest-cutedsl

.PHONY: help setup demo doctor test test-transformers test-oldest-cutedsl lint format bench wheel clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-20s %s\n", $$1, $$2 }' Makefile

setup: $(READY) ## Install the package and the pinned development versions

demo: $(READY) ## Train a 135M model for a few minutes, into a new folder under runs/
	$(BIN)/drgrpo train demo $(ARGS)

doctor: $(READY) ## Print versions and the back end in use, and check it
	$(BIN)/drgrpo doctor

test: $(READY) ## Run the tests; those that need a GPU are skipped without one
	$(BIN)/python -m pytest $(ARGS)

# A small environment that holds another transformers, and finds everything else in the main one.
# The main one's pytest plugins may belong to packages that it replaces, so they are not loaded.
test-transformers: $(READY) ## Test the switch on another release of transformers
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(OTHER)
	$(INSTALL) --quiet --compile-bytecode --python $(OTHER)/bin/python --refresh-package transformers \
		'transformers$(if $(filter newest,$(TRANSFORMERS)),,==$(TRANSFORMERS).*)'
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$($(OTHER)/bin/python $(SITE_PACKAGES))/main.pth"
	@$(OTHER)/bin/python -c 'import transformers; print("transformers", transformers.__version__)'
	$(OTHER)/bin/python -m pytest --disable-plugin-autoload -p xdist tests/hf compile_tests/test_generate.py $(ARGS)

# Its tracer refuses code that later ones take. It is one folder, which goes before the installed release.
test-oldest-cutedsl: $(READY) ## Build the CuteDSL kernels with the oldest release that is allowed
	$(INSTALL) --quiet --python $(BIN)/python --no-deps --target $(OLDEST_CUTEDSL) nvidia-cutlass-dsl==4.3.5
	PYTHONPATH=$(OLDEST_CUTEDSL):$(OLDEST_CUTEDSL)/nvidia_cutlass_dsl/python_packages \
		$(BIN)/python -m pytest 'compile_tests/test_builds.py::test_cute_kernels[90]' $(ARGS)

lint: $(READY) ## Check style, formatting and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY) ## Format the code and sort its imports
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

bench: $(READY) ## Run the benchmarks, most of which need a GPU
	$(BIN)/python -m pytest bench $(ARGS)

wheel: $(READY) ## Build the wheel and the source archive into dist/
	$(BIN)/python -m build --no-isolation

clean: ## Remove the environment, builds and caches, but not runs/
	rm -rf $(VENV) build dist .benchmarks .hypothesis .mypy_cache .pytest_cache .ruff_cache

# On Linux plain torch brings gigabytes of CUDA, so without a GPU the CPU build goes in first:
# from wherever pip is set up to look, or else from PyTorch's own index.
$(READY): requirements-dev.txt pyproject.toml Makefile
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed: name one, as in make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check $(UV)
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L 2>/dev/null | grep -q GPU; then \
		$(BIN)/python -m pip install --quiet --no-deps --no-compile $(TORCH)+cpu 2>/dev/null \
		|| $(INSTALL) --python $(BIN)/python --torch-backend cpu $(TORCH); \
	fi
	$(INSTALL) --quiet --compile-bytecode --python $(BIN)/python $(TORCH) --requirements requirements-dev.txt --editable .
	touch $@
