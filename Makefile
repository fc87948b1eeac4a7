PYTHON ?= python3
VENV ?= .venv
# PyTorch only exports the benchmark models, so it has an environment of its own.
EXPORT_VENV ?= .venv-export
# One more than the cores, up to eight, since many tests wait for other processes.
JOBS ?= $(shell $(PYTHON) -c 'import os; print(min(len(os.sched_getaffinity(0)) + 1, 8))')
TABLES ?= latency bf16 avx2 int8 tflite calibration layers tiny agent open light batch \
	families decoding building devices arm nodes offload farm chaos farm-tuning
# Arguments for pytest, such as files.
TESTS ?=

# Tests start hundreds of Pythons, which would each compile their modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test lint bench

install: $(VENV)/has-checks

demo: $(VENV)/has-test
	$(VENV)/bin/python -m bench demo

# The threads of OpenBLAS would spin on cores that other tests need.
test: export OPENBLAS_NUM_THREADS = 1
test: $(VENV)/has-test
	$(VENV)/bin/pytest --numprocesses $(JOBS) --dist worksteal --quiet $(TESTS)

lint: $(VENV)/has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/has-openvino $(EXPORT_VENV)/has-torch
	BEVEL_EXPORT_PYTHON=$(EXPORT_VENV)/bin/python $(VENV)/bin/python -m bench $(TABLES) --write

$(VENV)/bin/pip $(EXPORT_VENV)/bin/pip:
	$(PYTHON) -m venv $(@:/bin/pip=)

$(VENV)/has-test $(VENV)/has-lint: $(VENV)/has-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[$*]'
	touch $@

# Both at once with uv, which takes a quarter of pip's time but does not read pip's settings.
$(VENV)/has-checks: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet uv
	$(VENV)/bin/uv pip install --quiet --python $(VENV) --editable '.[test,lint]' || \
		$(VENV)/bin/pip install --quiet --editable '.[test,lint]'
	touch $(VENV)/has-test $(VENV)/has-lint $@

# scikit-image has the photographs. OpenVINO comes without its dependencies,
# of which one sends telemetry and the others are here already.
$(VENV)/has-openvino: $(VENV)/has-test
	$(VENV)/bin/pip install --quiet --no-deps openvino
	$(VENV)/bin/pip install --quiet scikit-image
	touch $@

$(EXPORT_VENV)/has-torch: | $(EXPORT_VENV)/bin/pip
	$(EXPORT_VENV)/bin/pip install --quiet torch==2.13.0 transformers onnx onnxscript
	touch $@
