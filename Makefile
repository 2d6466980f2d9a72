# Use the active environment if uqnb is installed in it. Otherwise build .venv.
SYSTEM_PYTHON := $(shell command -v python3 || command -v python)
VERSION_CHECK := import sys; assert sys.version_info >= (3, 15)
INSTALLED := $(shell "$(SYSTEM_PYTHON)" -I -c "$(VERSION_CHECK); from importlib.metadata import version; print(version('uqnb'))" 2>/dev/null)
ifeq ($(INSTALLED),)
PYTHON := .venv/bin/python
READY := .venv/ready
else
PYTHON := "$(SYSTEM_PYTHON)"
endif
# A copy of the collection runs its own package, whichever is installed.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

# One job for each core, up to eight, unless -j or JOBS is set. nproc would obey OpenMP's limits.
JOBS ?= $(shell { OMP_NUM_THREADS= OMP_THREAD_LIMIT= nproc || getconf _NPROCESSORS_ONLN; } 2>/dev/null | awk '{print $$1 < 8 ? $$1 : 8}')

# $(wildcard) would split a file name at its spaces.
list_executed = $(shell find notebooks -maxdepth 1 -name '[!.]*.ipynb' $(1) | sort | sed 's,^notebooks,build,; s/[ :]/\\&/g')
SUMMARIES := $(call list_executed,-name '00*')
ANALYSES := $(call list_executed,! -name '00*')

# Goals run in order, as in `make measure all test`. Only notebooks run in parallel.
ifneq ($(filter-out executed build/%,$(MAKECMDGOALS)),)
.NOTPARALLEL:
endif
MAKEFLAGS += --no-builtin-rules --no-print-directory
.PHONY: all executed test lab measure verify refresh supplement bench help FORCE

all: $(READY)  ## execute the notebooks that are out of date, with their figures and tables in results/
	@$(MAKE) $(if $(filter -j%,$(MAKEFLAGS)),,-j$(JOBS)) executed

executed: $(ANALYSES) $(SUMMARIES) | $(READY)
	@$(PYTHON) -m uqnb draw --no-execute

# papermill executes the notebook. The .d file beside the copy lists the records and files that it read and wrote.
build/%.ipynb: notebooks/%.ipynb $(READY)
	@$(PYTHON) -m uqnb draw '$(subst ','\'',$<)'

$(SUMMARIES): $(ANALYSES)

ifneq ($(filter executed build/%,$(MAKECMDGOALS)),)
-include build/*.d
# A file that is listed there, and has been deleted, triggers a rebuild.
/%: ;
endif

test: $(READY)  ## lint, types, unit tests, and outputs and tables against the records
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(if $(wildcard tests/test_*.py),OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n $(JOBS) --dist loadfile)
	@rm -rf build/check
	OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 UQNB_MODE=build UQNB_OUTPUT="$$PWD/build/check" \
		$(PYTHON) -m pytest -q -n $(JOBS) --dist loadfile --nbval --nbval-current-env notebooks $(wildcard tests/notebooks)
	@for table in build/check/tables/*; do \
		[ ! -e "$$table" ] || diff -u "$${UQNB_RESULTS:-results}/tables/$${table##*/}" "$$table" || exit 1; \
	done

lab: $(READY)  ## open the notebooks in JupyterLab
	$(PYTHON) -m jupyterlab --allow-root notebooks

measure: $(READY)  ## run the models for the missing records; ONLY="boolq 70m" narrows it
	@$(PYTHON) -m uqnb measure --only "$$ONLY" $(OPTIONS)

verify: $(READY)  ## check a random sample of each record against the real model; ONLY narrows it
	@$(PYTHON) -m uqnb verify --only "$$ONLY" $(OPTIONS)

refresh: $(READY)  ## write new outputs into the committed notebooks
	@$(MAKE) all
	@$(PYTHON) -m uqnb refresh --no-execute

supplement: $(READY)  ## pack pages, sources and records into dist/; OPTIONS=--anonymous for blind review
	@$(MAKE) all
	@$(PYTHON) -m uqnb supplement --no-execute $(OPTIONS)

bench: $(READY) benchmarks/.venv/ready  ## time uqnb beside lm-eval and lm-polygraph; ONLY=boolq narrows it
	@$(PYTHON) benchmarks/compare.py $$ONLY

help:  ## list these targets
	@sed -n 's/^\([a-z]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-11s %s\n", $$1, $$2}'

# Create the environment $(1), or replace one that has an older Python.
define create_environment
$(if $(shell "$(SYSTEM_PYTHON)" -c "$(VERSION_CHECK); print('ok')" 2>/dev/null),,\
	$(error uqnb needs Python 3.15 or later as `python3`. Install it, or use environment.yml with conda))
@$(1)/bin/python -c "$(VERSION_CHECK)" 2>/dev/null || rm -rf $(1)
"$(SYSTEM_PYTHON)" -m venv $(1)
endef

.venv/ready: pyproject.toml constraints.txt
	$(call create_environment,.venv)
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[test]"
	@touch $@

benchmarks/.venv/ready: benchmarks/requirements.txt
	$(call create_environment,benchmarks/.venv)
	benchmarks/.venv/bin/python -m pip install --quiet --requirement $<
	@touch $@
