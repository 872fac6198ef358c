PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
PIP_INSTALL = -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
KERNEL = $(wildcard src/glassrun/*/*.pyx src/glassrun/*/*.pxi src/glassrun/*/*.h)
INPUTS = Makefile pyproject.toml setup.py constraints.txt $(KERNEL)
PYTEST_OPTIONS = --quiet --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
SENSITIVE_TO_VERSIONS = tests/pytorch tests/probes tests/serving/test_export.py \
	tests/summary/test_graphs.py tests/summary/test_writer.py tests/records/test_remote.py \
	tests/cli/test_train.py

.PHONY: demo test test-slow test-long lint docs versions versions-short benchmarks kills combinations release wheels gpu

demo: $(VENV)/.demo
	$(VENV)/bin/glassrun demo

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest $(PYTEST_OPTIONS) -m "not slow and not long"

test-slow: $(VENV)/.test
	$(VENV)/bin/python -m pytest $(PYTEST_OPTIONS) -m "slow and not long"

test-long: $(VENV)/.test
	$(VENV)/bin/python -m pytest $(PYTEST_OPTIONS) -m long

lint: $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/.test
	$(VENV)/bin/python docs/write_reference.py $(REFERENCE)
	$(VENV)/bin/mkdocs build --strict

versions: $(VENV)/.test
	$(VENV)/bin/python tests/versions.py oldest $(PYTEST_OPTIONS)
	$(VENV)/bin/python tests/versions.py newest $(PYTEST_OPTIONS)

versions-short: $(VENV)/.test
	$(VENV)/bin/python tests/versions.py oldest $(PYTEST_OPTIONS) -m "not slow" $(SENSITIVE_TO_VERSIONS)

benchmarks: $(PEERS)/.peers
	for script in benchmarks/*.py; do echo; echo $$script; $(PEERS)/bin/python $$script || exit; done

kills: $(VENV)/.test
	$(VENV)/bin/python tests/random_kills.py 200
	$(VENV)/bin/python tests/random_kills.py 20 bucket

combinations: $(VENV)/.test
	$(VENV)/bin/python tests/combinations.py 1000 1
	$(VENV)/bin/python tests/combinations.py 200 2

wheels:
	$(PYTHON) tests/offline.py download

gpu:
	$(PYTHON) tests/offline.py run

release: $(VENV)/.test
	cd tests && $(abspath $(VENV))/bin/python -m released.record

$(VENV)/pyvenv.cfg $(PEERS)/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

$(VENV)/.demo: $(INPUTS) | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python $(PIP_INSTALL) --editable '.[report]'
	touch $@

$(VENV)/.test: $(INPUTS) | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python $(PIP_INSTALL) --editable '.[test,lint,docs]'
	touch $@ $(VENV)/.demo

$(PEERS)/.peers: $(INPUTS) benchmarks/peers.txt | $(PEERS)/pyvenv.cfg
	$(PEERS)/bin/python $(PIP_INSTALL) --editable '.[text,decode,tables,serve,pretrained,report]' --requirement benchmarks/peers.txt
	touch $@
