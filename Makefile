PYTHON ?= python3
PYTHON311 ?= python3.11
# The newest Python for which all of the tests' packages have wheels.
PYTHON_NEWEST ?= python3.14
VENV := .venv
BIN := $(VENV)/bin
MINDSPORE := .venv-mindspore
ORACLES := .venv-oracles
MLFLOW2 := .venv-mlflow2
PEERS := .venv-peers
OLDEST := .venv-oldest
NEWEST := .venv-newest
GATHERER := .venv-wheels
REHEARSAL_NEEDS := 'mindspore==2.10.0' 'numpy<2'
# The Linux machine for which `make wheels` gathers packages, and what it is to have.
PLATFORM ?= aarch64
GLIBC ?= 2.28
PYTHON_VERSION ?= 3.11
EXTRAS ?=
REHEARSAL ?=
WHEELS ?= wheels
WITH_PYTEST := -m pytest -n 2 --dist loadfile --no-loadscope-reorder
PYTEST := $(BIN)/python $(WITH_PYTEST)

.PHONY: docs run mindspore install test test-slow test-all test-oldest test-newest thorough lint bench wheels

run: $(VENV)/.run
	@$(BIN)/python run.py $(ARGS)

mindspore: $(MINDSPORE)/.done

install: $(VENV)/.dev mindspore $(ORACLES)/.done $(MLFLOW2)/.done

bench: $(VENV)/.dev $(PEERS)/.done $(ORACLES)/.done
	$(BIN)/python benchmarks/speed.py $(ARGS)

# uv chooses the versions, because pip would evaluate the packages' conditions for this machine.
RESOLVE = $(GATHERER)/bin/uv pip compile --quiet --no-header --no-annotate --system-certs \
    --python $(GATHERER)/bin/python --python-version $(PYTHON_VERSION) \
    --python-platform $(PLATFORM)-manylinux_$(subst .,_,$(GLIBC)) \
    --only-binary :all: --no-binary antlr4-python3-runtime
DOWNLOAD = $(GATHERER)/bin/pip download --quiet --no-deps --dest $(WHEELS) \
    --python-version $(PYTHON_VERSION) --platform manylinux2014_$(PLATFORM) \
    $(foreach n,$(shell seq $(subst 2.,,$(GLIBC)) -1 17),--platform manylinux_2_$(n)_$(PLATFORM))

wheels: $(GATHERER)/.done
	@mkdir -p $(WHEELS)
	@echo setuptools | $(RESOLVE) pyproject.toml - $(EXTRAS:%=--extra %) > $(WHEELS)/ropeway.txt
	@$(DOWNLOAD) --requirement $(WHEELS)/ropeway.txt
ifneq ($(REHEARSAL),)
	@printf '%s\n' $(REHEARSAL_NEEDS) | $(RESOLVE) - > $(WHEELS)/mindspore.txt
	@$(DOWNLOAD) --requirement $(WHEELS)/mindspore.txt
endif
	@echo "$(WHEELS) has the packages for $(PLATFORM), glibc $(GLIBC) and Python $(PYTHON_VERSION)."
	@echo "Copy this folder there, and run: PIP_NO_INDEX=1 PIP_FIND_LINKS=$(WHEELS) make run"

test: $(VENV)/.dev mindspore
	$(PYTEST) -m "not slow and not thorough" $(ARGS)

test-slow: $(VENV)/.dev mindspore
	$(PYTEST) -m "slow and not thorough" $(ARGS)

test-all: $(VENV)/.dev mindspore
	$(PYTEST) -m "not thorough" $(ARGS)

test-oldest: $(OLDEST)/.done mindspore
	$(OLDEST)/bin/python $(WITH_PYTEST) -m "not thorough" $(ARGS)

test-newest: $(NEWEST)/.done mindspore
	$(NEWEST)/bin/python $(WITH_PYTEST) -m "not thorough" $(ARGS)

# With XLA_FLAGS set, the tests compile as users do. See tests/conftest.py.
thorough: install
	XLA_FLAGS="$(XLA_FLAGS)" $(PYTEST) $(ARGS)
	$(MAKE) --keep-going test-oldest test-newest

docs: $(VENV)/.dev
	$(BIN)/python docs/make_reference.py > docs/reference.md
	$(BIN)/python docs/make_api.py > docs/api.md

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Ropeway needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/pip
	@echo "Installing Ropeway into $(VENV). This takes a few minutes, once."
	@$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.run

# Python 3.11 has wheels of all the oldest versions.
$(OLDEST)/.done: pyproject.toml tests/support/lower_bounds.py
	@$(PYTHON311) -V || { echo "Name a Python 3.11: make PYTHON311=/path/to/python"; exit 1; }
	$(PYTHON311) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python tests/support/lower_bounds.py > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/constraints.txt --editable '.[dev]'
	@touch $@

$(NEWEST)/.done: pyproject.toml
	@$(PYTHON_NEWEST) -V || { echo "Name a Python 3.14: make PYTHON_NEWEST=/path/to/python"; exit 1; }
	$(PYTHON_NEWEST) -m venv --clear $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --editable '.[dev]'
	@touch $@

# MindSpore needs NumPy 1 and Python 3.9 to 3.12, so it cannot share JAX's environment.
$(MINDSPORE)/.done:
	@for python in $(PYTHON) python3.12 python3.11 python3.10 python3.9; do \
	    if $$python -c 'import sys; sys.exit(sys.version_info >= (3, 13))' 2>/dev/null; then \
	        echo "Installing MindSpore (2.5 GB) into $(MINDSPORE)."; \
	        $$python -m venv $(MINDSPORE) && \
	        $(MINDSPORE)/bin/pip install --quiet $(REHEARSAL_NEEDS) && touch $@; \
	        exit; \
	    fi; \
	done; \
	echo "MindSpore needs Python 3.9 to 3.12, and none was found. Its tests will be skipped."

# The oracles for pretrained weights, and the peers of `make bench`, stay out of Ropeway's own.
# torchvision imports only beside the build of torch that it was compiled for.
$(ORACLES)/.done: Makefile
	$(PYTHON) -m venv $(ORACLES)
	$(ORACLES)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 timm transformers peft trl \
	    sentence-transformers
	$(ORACLES)/bin/python -c 'import peft, timm, transformers, trl'
	@touch $@

# An older server, as teams still run.
$(MLFLOW2)/.done:
	$(PYTHON) -m venv $(MLFLOW2)
	$(MLFLOW2)/bin/pip install --quiet 'mlflow==2.22.*' 'sqlalchemy<2.1'
	@touch $@

$(PEERS)/.done: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	@touch $@

$(GATHERER)/.done:
	$(PYTHON) -m venv $(GATHERER)
	$(GATHERER)/bin/pip install --quiet --upgrade pip 'uv>=0.11'
	@touch $@
