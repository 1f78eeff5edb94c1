# `make run` and `make test` need only Python 3.11+ and make. Everything they install goes into $(VENV).

PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= In two sentences, why is the sky blue?
export PROMPT

# CuPy's build follows the newest CUDA that the driver supports. Without a driver this is empty.
CUDA := $(shell $(PYTHON) -c "import ctypes; v = ctypes.c_int(); \
	ctypes.CDLL('libcuda.so.1').cuDriverGetVersion(ctypes.byref(v)); \
	print('cuda13' if v.value >= 13000 else 'cuda12' if v.value >= 12000 else '')" 2>/dev/null)

C_SOURCES = $(shell find ninfer plugins tests -name '*.cu' -o -name '*.cuh' -o -name '*.[ch]' -o -name '*.cpp')

.PHONY: run test quick lint

run: $(VENV)/.has-$(or $(CUDA),ninfer)
	$(VENV)/bin/ninfer $(MODEL) --prompt "$$PROMPT" $(FLAGS)

PYTEST = $(VENV)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

test quick: $(VENV)/.has-test $(if $(CUDA),$(VENV)/.has-$(CUDA)) $(if $(NINFER_TEST_DATA),$(VENV)/.has-conformance)

# The whole suite. FLAGS=--exhaustive adds the slow cases that repeat others.
test:
	$(PYTEST) $(FLAGS)

# The quick tier takes under two minutes on two cores. It has some tests of every package, and needs no GPU.
quick:
	$(PYTEST) @tests/quick.txt -k 'not (emulator or cuda or for_a_gpu)' $(FLAGS)

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	@$(VENV)/bin/clang-format --dry-run --Werror $(C_SOURCES)
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/bin/pip:
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('ninfer needs Python 3.11+; try make PYTHON=python3.11')"
	$(PYTHON) -m venv $(VENV)

# .has-EXTRA records that the project is installed with that extra, and .has-ninfer that it is with none.
$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable ".$(filter-out [ninfer],[$*])"
	@touch $@

.NOTPARALLEL:
