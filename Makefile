MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# `make serve TORCH=no` leaves out torch, and with it gigabytes of CUDA. The cpu backend does without it.
TORCH ?= yes

.PHONY: serve test test-all test-gpu quick lint check resolve

serve: $(VENV)/.serve-torch-$(TORCH)
	$(BIN)/ringmill serve $(MODEL) $(FLAGS)

# Tests start hundreds of processes, which need their bytecode kept and their idle threads asleep.
test test-all quick: export PYTHONDONTWRITEBYTECODE :=
test test-all quick: export OMP_WAIT_POLICY := passive
test test-all quick: export OMP_NUM_THREADS := 1
# Most tests expect the cpu backend, which an engine would pass over for a GPU.
test test-all quick: export CUDA_VISIBLE_DEVICES :=

test: SELECTION := -m 'not exhaustive'
test test-all: $(VENV)/.test
	$(MAKE) -j2 lint check
	$(BIN)/pytest -n 3 --dist worksteal $(SELECTION) $(FLAGS)

test-gpu: $(VENV)/.test
	$(BIN)/ringmill check --device cuda
	$(BIN)/pytest -n 3 -m gpu $(FLAGS)

quick: lint
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow' $(FLAGS)

# mypy does not follow the package-dir mapping, so it reads a tree of links.
lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/types && mkdir -p build/types/ringmill
	cd build/types/ringmill && ln -s ../../../api/* ../../../actors ../../../shm ../../../tools ../../../web .
	PYTHONHASHSEED=0 MYPYPATH=build/types $(BIN)/mypy -p ringmill

# It also compiles the kernels, which each of pytest's workers would otherwise do for itself.
check: $(VENV)/.test
	$(BIN)/ringmill check --model toy

# An install can pass on a local build of torch, which requires less than the index's does. So this resolves
# the constraints as a plain Linux machine would, from the index's metadata alone.
resolve: $(VENV)/.test
	for python in 3.11 3.13; do \
		$(BIN)/uv pip compile pyproject.toml --all-extras --constraints constraints.txt --no-config --quiet \
			--python $(BIN)/python --python-version $$python --python-platform x86_64-manylinux_2_28 \
			>/dev/null || exit 1; \
	done

# The pip that comes with Python 3.11 takes twice as long to install everything.
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -c constraints.txt pip

$(VENV)/.serve-torch-yes: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

# pip cannot leave out a dependency, and uv can.
$(VENV)/.serve-torch-no: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt uv
	echo torch | $(BIN)/uv pip install --python $(BIN)/python --excludes /dev/stdin -c constraints.txt -e .
	touch $@

$(VENV)/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -c constraints.txt -e '.[test]'
	touch $@
