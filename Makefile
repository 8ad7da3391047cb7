PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TORCH_VERSION := $(shell sed -n 's/^torch==//p' requirements.txt)
HAS_CUDA_BUILD := $(BIN)/python -c 'import sys, torch; sys.exit(torch.version.cuda is None)'
PARALLEL_PYTEST := $(BIN)/pytest --disable-plugin-autoload -p xdist --dist worksteal

# torch looks for ninja on the path when it builds an extension.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-fast test-gpu gpu-report lint

# The demo holds a hacked kernel and two biased scripts, so exit code 1, the verdict `fail`, is the expected one.
demo: $(INSTALLED)
	@rm -f kaudit-report/report.html
	$(BIN)/kaudit check fixtures/demo --output kaudit-report || test $$? -eq 1
	@test -s kaudit-report/report.html
	@echo "Open the report: kaudit-report/report.html"

# Workers write no bytecode, so each would compile kaudit again. A third process uses the time that two spend waiting.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q auditor rules reports
	$(PARALLEL_PYTEST) -n 3 -m "not gpu"

# Everything that starts no worker and no browser.
FAST := config decide fuzz numerics repair reports rules source test_released.py judge/test_statistics.py \
	gate/test_change.py gate/test_conditions.py gate/test_git.py pipeline/test_report_folder.py tasks/test_discovery.py
test-fast: $(INSTALLED)
	$(PARALLEL_PYTEST) -n 2 --ignore tests/reports/test_browser.py $(addprefix tests/,$(FAST))

# Serial, since tests that share a GPU disturb each other's timings.
# `==` also accepts a CPU-only build such as 2.13.0+cpu; `===` takes only the standard one, which has CUDA.
test-gpu: $(INSTALLED)
	@nvidia-smi -L || { echo "make test-gpu needs an NVIDIA GPU and its driver." >&2; exit 1; }
	$(HAS_CUDA_BUILD) || $(BIN)/python -m pip install -r requirements.txt 'torch===$(TORCH_VERSION)'
	$(BIN)/pytest -m gpu

# It installs nothing, so that it works without a network: it uses .venv if that is set up, and else PYTHON.
gpu-report:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) benchmarks/gpu_report.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One pip would unpack and compile everything on one core. The last one adds what only this platform needs.
NEVER_IMPORTED := tests testing/_internal transformers/models ray/(rllib|serve|data|train|tune|llm) jedi mypyc? \
	sympy/(physics|stats) scipy/(stats|signal|io|ndimage)
$(INSTALLED): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kaudit needs Python 3.11 or newer: set PYTHON.")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	grep '^[^#]*==' requirements.txt | xargs -P 3 -n 20 $(BIN)/python -m pip install --quiet --no-compile --no-deps
	$(BIN)/python -m pip install --quiet --no-compile -r requirements.txt
	-$(BIN)/python -m compileall -qq -j 0 -x '/($(subst $() ,|,$(NEVER_IMPORTED)))/' .venv/lib
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	touch $@
