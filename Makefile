CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
RUN = "$(CONDA)" run $(if $(filter conda,$(notdir $(CONDA))),--no-capture-output) -p ./.conda
KERNELS = native/patches native/exact native/vectors.h $(wildcard native/patches/* native/exact/*)
RIVALS = .build/rivals/bin/python
HEDGELENS_HOME ?= $(HOME)/.cache/hedgelens
OLDEST = $(HEDGELENS_HOME)/oldest
FIREFOX = $(HEDGELENS_HOME)/firefox
# Quarto walks every folder of a project twice in a render, but follows no link.
ENVIRONMENT = $(HEDGELENS_HOME)/conda-$(firstword $(shell pwd | cksum))
STUDY ?= main
# For each of the tests' workers, which share the cores.
ONE_THREAD = OPENBLAS_NUM_THREADS=1 LOKY_MAX_CPU_COUNT=1 OMP_WAIT_POLICY=passive

.PHONY: paper install test test-site test-slow test-oldest test-firefox lint reproduce bench digests reference figure probe chromium

paper: install
	$(RUN) quarto render $(if $(filter-out main,$(STUDY)),--profile $(STUDY))

install: .conda/.package

test: install
	$(RUN) env $(ONE_THREAD) pytest --numprocesses 2 --dist loadfile --ignore tests/site

test-site: install chromium
	$(RUN) pytest tests/site

test-slow: install chromium $(foreach build,stock avx2 clang rivals,.build/$(build)/.installed)
	$(RUN) pytest -m slow

# The lowest versions that pyproject.toml allows, beside two packages that researchers often have.
test-oldest: install chromium
	$(RUN) uv venv --quiet --clear --no-project "$(OLDEST)"
	$(RUN) uv pip install --quiet --python "$(OLDEST)" --resolution lowest-direct \
		.build/patched/*.whl --editable '.[test]' 'numba>=0.68' 'transformers>=5.27'
	$(RUN) "$(OLDEST)/bin/python" -m pytest

# Later Playwrights send a command that a stock Firefox does not know.
test-firefox: install
	"$(CONDA)" create --quiet --yes -p "$(FIREFOX)" -c conda-forge firefox
	$(RUN) python -m pip install --quiet --upgrade --target "$(FIREFOX)/site" 'playwright==1.58.*'
	$(RUN) env FIREFOX="$(FIREFOX)/bin/firefox" PYTHONPATH="$(FIREFOX)/site" pytest -m slow -k firefox

lint: install
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports
	$(RUN) actionlint

# The browser tests take $CHROMIUM or the one on the PATH, then Debian's, then Playwright's own.
chromium: install
	@if [ -n "$(CHROMIUM)" ] || command -v chromium >/dev/null; then :; \
	elif [ "$$(id -u)" = 0 ] && grep -qs '^ID=debian' /etc/os-release; then \
		apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium fonts-liberation; \
	else $(RUN) playwright install chromium; fi

reproduce: install
	$(RUN) hedgelens verify $(STUDY) --recompute everything

bench: install .build/stock/.installed .build/rivals/.installed
	$(RUN) env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python -m tests.benchmarks $(BENCH)

# The figures of the README and the manual.
figure: install
	$(RUN) hedgelens figure bits --output docs/figure.svg
	$(RUN) python -m tests.readme_figure
	$(RUN) python -m tests.intervention_figures

# What `load_probe("paper")` loads.
probe: install
	$(RUN) python -m hedgelens.api.study_probe

# After a deliberate change to the exact arithmetic.
digests: install
	$(RUN) env REWRITE_DIGESTS=1 pytest tests/backend/test_exact.py -k committed_bytes

reference: .build/rivals/.installed
	$(RIVALS) -m tests.models.make_reference

.conda/.environment: environment.yml
	@test -n "$(CONDA)" || { echo "Install micromamba, mamba or conda first."; exit 1; }
	rm -rf .conda "$(ENVIRONMENT)"
	"$(CONDA)" env create --quiet --yes -p "$(ENVIRONMENT)" -f environment.yml
	ln -s "$(ENVIRONMENT)" .conda
	touch $@

.conda/.llama: .conda/.environment native/build.sh native/lean.cmake native/source.txt $(KERNELS)
	$(RUN) sh native/build.sh patched .build/patched
	$(RUN) python -m pip install --quiet --no-deps --force-reinstall .build/patched/*.whl
	touch $@

.conda/.package: .conda/.llama pyproject.toml constraints.txt
	$(RUN) python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(RUN) python -m compileall -q analysis
	touch $@

# Other builds of llama.cpp, for `PYTHONPATH=.build/NAME/site`.
define other_build
$(RUN) env $(2) sh native/build.sh $(1) $(@D)
$(RUN) python -m pip install --quiet --no-deps --target $(@D)/site $(@D)/*.whl
touch $@
endef

.build/stock/.installed: native/source.txt | .conda/.environment
	$(call other_build,stock)

.build/avx2/.installed: native/source.txt $(KERNELS) | .conda/.environment
	$(call other_build,patched,CC=gcc CXX=g++ CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_AVX2=ON")

.build/clang/.installed: native/source.txt $(KERNELS) | .conda/.environment
	$(call other_build,patched,CC=clang CXX=clang++)

# PyTorch stays out of the paper's environment.
.build/rivals/.installed: tests/benchmarks/rivals.txt | .conda/.environment
	$(RUN) python -m venv --clear "$(HEDGELENS_HOME)/rivals"
	mkdir -p .build && ln -sfn "$(HEDGELENS_HOME)/rivals" .build/rivals
	$(RIVALS) -m pip install --quiet --requirement tests/benchmarks/rivals.txt
	touch $@
