# For a machine without a card. On an Ascend host, install as the README says, which leaves its torch alone.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# torch_npu needs the CPU build of the torch with its own version.
TORCH_VERSION := 2.13.0
IS_LINUX := $(filter Linux,$(shell uname))

PY := .venv/bin/python
NPU_PY := .venv-npu/bin/python
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: serve test lint test-cpu test-npu

serve: .venv/installed
	$(PY) serve.py --model $(MODEL) $(ARGS)

# mypy and pip each use one core, so they run side by side.
test:
	$(MAKE) -j 2 lint $(if $(IS_LINUX),.venv-npu/installed)
	$(MAKE) test-cpu test-npu

lint: .venv/installed-for-tests
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

test-cpu: .venv/installed-for-tests
	OMP_NUM_THREADS=1 $(PY) -m pytest -n 2

ifdef IS_LINUX
test-npu: .venv-npu/installed
	OMP_NUM_THREADS=1 $(NPU_PY) tests/null_device/run.py -- $(NPU_PY) -m pytest -n 2 tests/npu
else
test-npu:
	@echo "Skipping the null-device tests: torch_npu exists only for Linux."
endif

# On Linux, PyPI's torch is a CUDA build of several GB. Ask pip's own sources first, then PyTorch's CPU index.
.venv/installed: pyproject.toml
	test -x $(PY) || $(PYTHON) -m venv .venv
ifdef IS_LINUX
	$(PY) -m pip install torch==$(TORCH_VERSION)+cpu 2>/dev/null || \
		$(PY) -m pip install torch==$(TORCH_VERSION)+cpu --extra-index-url https://download.pytorch.org/whl/cpu
else
	$(PY) -m pip install torch==$(TORCH_VERSION)
endif
	$(PY) -m pip install -e .
	touch $@

.venv/installed-for-tests: .venv/installed
	$(PY) -m pip install -e '.[test]'
	touch $@

# With torch_npu installed, `import torch` needs CANN, so it gets an environment of its own, layered over .venv.
.venv-npu/installed: .venv/installed-for-tests
	@$(PY) -c 'import torch; raise SystemExit(bool(torch.version.cuda))' || \
		{ echo "torch_npu needs torch's CPU build, which .venv lacks. Delete .venv and run make again."; exit 1; }
	test -x $(NPU_PY) || $(PY) -m venv .venv-npu
	echo "import site; site.addsitedir('$$($(PY) $(SITE_PACKAGES))')" \
		> "$$($(NPU_PY) $(SITE_PACKAGES))/main-environment.pth"
	$(NPU_PY) -m pip install torch_npu==$(TORCH_VERSION)
	touch $@
