PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := pytest -n 2 --dist loadfile
# pip compiles nothing here, so Python must keep the bytecode of what it imports.
unexport PYTHONDONTWRITEBYTECODE

# Each set of versions has its own environment, unless VENV names one.
NEWEST := $(if $(filter file,$(origin VENV)),.venv-newest,$(VENV))
OLDEST := $(if $(filter file,$(origin VENV)),.venv-oldest,$(VENV))
TEST_TOOLS := hypothesis pytest pytest-timeout pytest-xdist pytorch-ignite torchbearer
# What runs on the stand-in CUDA device, beside the tests that are marked `gpu`.
DEVICE_TESTS := tests/tensors tests/diagnosis/test_cases.py tests/integrations/test_contract.py \
	$(patsubst %,tests/guard/test_%.py,one_line skipping dropping watch step rollback hidden_damage fault_injection compiled example)
# What is most likely to break with another version of torch or of a framework.
CORE_TESTS := $(patsubst %,tests/guard/test_%.py,one_line skipping dropping any_optimizer compiled spikes example) \
	tests/integrations/test_contract.py tests/compat/test_probes.py tests/diagnosis/test_trace.py \
	tests/gradients/test_planted_bugs.py tests/distributed tests/cli/test_demo.py \
	tests/incidents/test_run_record.py tests/wiring tests/preflight/test_files.py tests/preflight/test_leakage.py \
	tests/diagnosis/test_kernel_checks.py tests/gpu -k "not 4-ranks"
# Some of every layer, without the suites that train for long or start several ranks.
QUICK_TESTS := $(patsubst %,tests/%,tensors recording diagnosis incidents logs schedules data compat wiring) \
	$(patsubst %,tests/guard/test_%.py,one_line skipping watch spikes phases policy cost replays_leave_no_trace) \
	$(patsubst %,tests/integrations/test_%.py,lightning huggingface) $(patsubst %,tests/auto/test_%.py,loops no_harm) \
	tests/recovery/test_strategy.py tests/causes/test_history.py tests/project/test_patches.py

.PHONY: test test-quick test-accelerator test-newest test-oldest test-gpu lint format demo bench

test: lint
	$(BIN)/$(PYTEST)

test-quick: lint
	$(BIN)/$(PYTEST) $(QUICK_TESTS)

# The stand-in needs a C++ compiler, which `make test` does not.
test-accelerator: export TEST_DEVICE := standin
test-accelerator: $(VENV)/.dev
	$(BIN)/python -c "import tests"
	$(BIN)/$(PYTEST) -m gpu $(shell grep -rlE --include='test_*.py' 'mark\.gpu|every_device' tests)
	$(BIN)/$(PYTEST) $(DEVICE_TESTS)

test-newest: $(NEWEST)/.newest
	$(NEWEST)/bin/pip install --quiet --no-deps --force-reinstall .
	$(NEWEST)/bin/$(PYTEST) tests/integrations/test_isolated.py tests/recovery/test_optimizers.py $(CORE_TESTS)

test-oldest: $(OLDEST)/.oldest
	$(OLDEST)/bin/pip install --quiet --no-deps --force-reinstall .
	$(OLDEST)/bin/$(PYTEST) tests/alerts $(CORE_TESTS)

# Without an environment of ours it uses the machine's Python.
test-gpu:
	PYTHONPATH=$(CURDIR)/src:$(PYTHONPATH) HF_HUB_OFFLINE=1 $(or $(wildcard $(BIN)/python),$(PYTHON)) -m tests.gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

demo: $(VENV)/.demo
	$(BIN)/surefoot demo

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e ".[demo]"
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -r requirements-dev.txt
	touch $@

# fastai is tested here alone: it needs torchvision, which does not import beside the pinned CPU build of torch.
$(NEWEST)/.newest: pyproject.toml
	test -x $(NEWEST)/bin/pip || $(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --no-compile ".[demo,huggingface,lightning,report]" $(TEST_TOOLS) \
		diffusers fastai schedulefree timm torchao
	touch $@

$(OLDEST)/.oldest: pyproject.toml constraints-oldest.txt
	test -x $(OLDEST)/bin/pip || .ci/venv-python310 $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --no-compile -c constraints-oldest.txt \
		".[demo,huggingface,lightning,notify,report]" $(TEST_TOOLS) setuptools
	touch $@
