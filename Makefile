PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
CORPUS ?= starter
TORCH_INDEX ?=
CUDA_NOTICE := On Linux, PyTorch comes with about 3 GB of CUDA libraries. Without an NVIDIA GPU, press Ctrl-C and add \
	TORCH_INDEX=https://download.pytorch.org/whl/cpu to this command.
BIN := $(VENV)/bin
comma := ,
INSTALLED := $(VENV)/.installed-$(subst $(comma),-,$(EXTRAS))
OLDEST := $(VENV)/oldest
PEERS := $(VENV)/.installed-peers

.PHONY: demo test test-oldest lint bench install

demo: install
	$(BIN)/rejoinder run

test: install
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -n 2 --dist worksteal --durations 8

# The same tests, on the lowest version that pyproject.toml allows of each dependency.
test-oldest: install
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --clear --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip compile --quiet --python $(OLDEST) --resolution lowest-direct pyproject.toml -o $(OLDEST)/floors.txt
	$(BIN)/uv pip install --python $(OLDEST) --constraint $(OLDEST)/floors.txt --editable '.[dev]'
	PATH="$(abspath $(OLDEST))/bin:$$PATH" $(OLDEST)/bin/pytest -n 2 --dist worksteal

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
	@$(BIN)/pip show --quiet torch 2>/dev/null || test "$$(uname)" != Linux || test -n "$(TORCH_INDEX)" || echo "$(CUDA_NOTICE)"
	test -z "$(TORCH_INDEX)" || $(BIN)/pip install --constraint constraints.txt --index-url "$(TORCH_INDEX)" torch
	$(BIN)/pip install --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@
