PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
CORPUS ?= starter
BIN := $(VENV)/bin
comma := ,
INSTALLED := $(VENV)/.installed-$(subst $(comma),-,$(EXTRAS))
PEERS := $(VENV)/.installed-peers

.PHONY: demo test lint bench install

demo: install
	$(BIN)/rejoinder run

test: install
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -n 2 --dist worksteal --durations 8

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench CORPUS=path/to/dailydialog JOBS='sampling self-play'
bench: $(PEERS)
	$(BIN)/python -m benchmarks $(JOBS) --corpus "$(CORPUS)"

install: $(INSTALLED)

# Joey NMT pins old versions of torch's neighbours, so it comes without them; the extra has what it imports.
$(PEERS): $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/pip install --quiet --no-deps joeynmt==2.3.0
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rejoinder needs Python 3.11 or later; try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@
