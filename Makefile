MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: serve test check lint

serve: $(VENV)/.serve
	$(BIN)/ringmill serve $(MODEL) $(FLAGS)

# Tests start hundreds of processes, which need their bytecode kept and their idle threads asleep.
test: export PYTHONDONTWRITEBYTECODE :=
test: export OMP_WAIT_POLICY := passive
test: export OMP_NUM_THREADS := 1
test: $(VENV)/.test
	$(MAKE) -j2 lint check
	$(BIN)/pytest -n 3 --dist worksteal $(FLAGS)

# It also compiles the kernels, which each of pytest's workers would otherwise do for itself.
check: $(VENV)/.test
	$(BIN)/ringmill check --model toy

# mypy does not follow the package-dir mapping, so it reads a tree of links.
lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/types && mkdir -p build/types/ringmill
	cd build/types/ringmill && ln -s ../../../api/* ../../../actors ../../../shm ../../../tools ../../../web .
	PYTHONHASHSEED=0 MYPYPATH=build/types $(BIN)/mypy -p ringmill

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

$(VENV)/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -c constraints.txt -e '.[test]'
	touch $@
