# The Python that creates .venv: 3.10 or newer.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
STAMPS := .venv/stamps

sources = $(shell find $(wildcard $(1)) /dev/null -type f -not -path '*/__pycache__/*')
C_SOURCES = $(filter %.c %.h,$(call sources,proxy simulator tests))
# The Python that may have a hand in generated C: all but the parts that certainly have none.
GENERATORS = $(filter-out $(foreach part,cli coordinator criu hooks launch rpc,python/mulligan/$(part)/%),\
	$(filter %.py,$(call sources,python/mulligan/*/)))

.PHONY: setup test soak bench lint format demo wheel clean
.DELETE_ON_ERROR:

setup: $(STAMPS)/protos $(STAMPS)/native $(STAMPS)/simulator $(STAMPS)/criu

test: setup
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder tests

# Every call of a step, 1,000 mixed faults and the deeper protocol checks. SEED=N repeats one mixed run.
soak: setup
	MULLIGAN_SOAK=1 MULLIGAN_SOAK_SEED=$(SEED) $(BIN)/pytest -n 2 $(if $(SEED),-k mixed) tests/soak tests/protocol

bench: setup
	$(BIN)/python benchmarks/snapshots.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/python scripts/tidy.py

format: $(STAMPS)/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_SOURCES)

demo: setup
	$(BIN)/python scripts/demo.py

# By way of a source archive, so that nothing built in place can end up in the wheel.
wheel: $(STAMPS)/installed
	$(BIN)/pyproject-build --no-isolation --outdir dist .

clean:
	rm -rf build dist python/*.egg-info python/mulligan/rpc/*_pb2* $(STAMPS)
	find python \( -name '*.so' -o -name '*.so.*' \) -delete

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(STAMPS)/installed: pyproject.toml setup.py constraints.txt | $(BIN)/pip
	$(PIP) install --quiet --requirement constraints.txt
	MULLIGAN_BUILT_BY_MAKE=1 $(PIP) install --quiet --constraint constraints.txt --no-build-isolation --editable '.[dev]'
	@mkdir -p $(STAMPS) && touch $@

$(STAMPS)/protos: $(STAMPS)/installed scripts/build_protos.py $(call sources,protos)
	$(BIN)/python scripts/build_protos.py
	@touch $@

$(STAMPS)/native: $(STAMPS)/installed scripts/build_native.py scripts/vendor_headers.py $(call sources,proxy) $(GENERATORS)
	$(BIN)/python scripts/build_native.py
	@touch $@

$(STAMPS)/simulator: $(STAMPS)/installed scripts/build_simulator.py scripts/vendor_headers.py $(call sources,simulator)
	$(BIN)/python scripts/build_simulator.py
	@touch $@

# Only durable checkpoints need it, so a machine that cannot get it is told so, once, and set-up goes on.
$(STAMPS)/criu: $(STAMPS)/installed python/mulligan/criu/unpack.py
	$(BIN)/python scripts/unpack_criu.py --optional
	@touch $@
