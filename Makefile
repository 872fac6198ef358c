PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
PIP_INSTALL = -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
KERNEL = $(wildcard src/glassrun/*/*.pyx src/glassrun/*/*.pxi src/glassrun/*/*.h)
INPUTS = Makefile pyproject.toml setup.py constraints.txt $(KERNEL)

.PHONY: demo test lint benchmarks kills release

demo: $(VENV)/.demo
	$(VENV)/bin/glassrun demo

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadgroup

lint: $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

benchmarks: $(PEERS)/.peers
	for script in benchmarks/[!_]*.py; do $(PEERS)/bin/python $$script || exit; done

kills: $(VENV)/.test
	$(VENV)/bin/python tests/random_kills.py 200

release: $(VENV)/.test
	cd tests && $(abspath $(VENV))/bin/python -m released.record

$(VENV)/pyvenv.cfg $(PEERS)/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

$(VENV)/.demo: $(INPUTS) | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python $(PIP_INSTALL) --editable .
	touch $@

$(VENV)/.test: $(INPUTS) | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python $(PIP_INSTALL) --editable '.[test,lint]'
	touch $@ $(VENV)/.demo

$(PEERS)/.peers: $(INPUTS) benchmarks/peers.txt | $(PEERS)/pyvenv.cfg
	$(PEERS)/bin/python $(PIP_INSTALL) --editable '.[text,tables,serve,pretrained]' --requirement benchmarks/peers.txt
	touch $@
