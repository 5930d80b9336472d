PYTHON ?= $(shell tools/find_python.sh)
VENV := .venv
BIN := $(VENV)/bin
CONSTRAINTS := constraints.txt
PIP_INSTALL := PIP_BUILD_CONSTRAINT=$(CONSTRAINTS) $(BIN)/pip install -qq --constraint $(CONSTRAINTS)

.PHONY: demo test test-slow check-install constraints lint bundles docs

demo: $(VENV)/installed
	$(BIN)/monai-ext demo

test: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: $(VENV)/installed $(VENV)/label/installed $(VENV)/peers/installed
	MONAI_EXT_LABEL=$(abspath $(VENV)/label) MONAI_EXT_TEST_LIBRARIES=$(abspath $(VENV)/peers) \
		$(BIN)/pytest -n 2 --dist worksteal -m slow

check-install:
	PYTHON="$(PYTHON)" tools/check_install.sh

constraints:
	tools/update_constraints.sh

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bundles: $(VENV)/installed
	$(BIN)/python -m tools.make_bundles

docs: $(VENV)/installed
	$(BIN)/python -m tools.make_api_reference
	$(BIN)/python -m tools.make_settings_reference

$(VENV)/installed: pyproject.toml $(CONSTRAINTS)
	"$(PYTHON)" -m venv $(VENV)
	$(PIP_INSTALL) --editable ".[dev]"
	touch $@

# An optional slide reader for Linux. It reads on a CPU without the CUDA packages that it depends on.
$(VENV)/cucim-installed: $(CONSTRAINTS) | $(VENV)/installed
	$(PIP_INSTALL) --no-deps cucim-cu13
	touch $@

# MONAI Label and what its bundle task imports, kept apart: with ITK installed, MONAI reads files differently.
$(VENV)/label/installed: $(CONSTRAINTS) | $(VENV)/installed
	rm -rf $(@D)
	$(PIP_INSTALL) --target $(@D) --no-deps monailabel itk-core itk-io pynrrd
	$(PIP_INSTALL) --target $(@D) expiring_dict pydantic-settings
	touch $@

# Libraries that only some slow tests import. highdicom's dependency pyjpegls would need a compiler, and transformers
# would slow down every import of MONAI.
$(VENV)/peers/installed: $(CONSTRAINTS) | $(VENV)/installed
	rm -rf $(@D)
	$(PIP_INSTALL) --target $(@D) --no-deps --no-compile highdicom rt-utils opencv-python-headless \
		transformers regex "kernels<0.20" "tokenizers<0.24"
	touch $@
