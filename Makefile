# Sets up Deltafin in .venv and runs it: `make chat` asks a question, `make test` runs the tests.
# Paths stay relative, so that the checkout's own may hold spaces. Needs only GNU make 3.81.

BIN := .venv/bin
PACKAGES := cli client daemon tiers warmer

# The question travels in the environment, so neither make nor the shell interprets it.
# Only the command line counts, since zsh users often export a PROMPT of their own.
ifeq ($(origin PROMPT),command line)
QUESTION := $(value PROMPT)
else
QUESTION := Why is the sky blue? Answer in two sentences.
endif
export QUESTION
unexport PROMPT

.PHONY: chat test test-slow lint stress bench bench-k3 bench-store clean environment dev-environment
.NOTPARALLEL:

chat: environment
	@$(BIN)/deltafin chat -- "$$QUESTION"
	@printf '%s\n' '' 'To run Deltafin directly:' \
	    '  $(BIN)/deltafin chat "Your question"   one answer' \
	    '  $(BIN)/deltafin chat                   a conversation' \
	    '  $(BIN)/deltafin --help                 everything else' >&2

# With DELTAFIN_TEST_REQUIRE=1 the real Granite is downloaded, and a skipped test fails.
test: dev-environment
	$(BIN)/pytest -n 2 --dist worksteal $(PYTEST_ARGS)

test-slow: dev-environment
	$(BIN)/pytest -n 2 --dist worksteal -m "slow and not stress" $(PYTEST_ARGS)

stress: dev-environment
	$(BIN)/pytest -n 2 --dist worksteal -m stress $(PYTEST_ARGS)

# BENCH_ARGS names cases and folders; BENCH_ARGS=--help lists them, and what they need.
bench:
	@sh scripts/set_up.sh dev,bench
	PYTHONPATH=tests $(BIN)/python -m benchmarks.table $(BENCH_ARGS)

bench-k3: dev-environment
	PYTHONPATH=tests $(BIN)/python -m benchmarks.k3

bench-store: dev-environment
	PYTHONPATH=tests $(BIN)/python -m benchmarks.store

lint: dev-environment $(PACKAGES:%=build/typing/deltafin/%)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --platform linux & \
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin; \
	darwin=$$?; wait $$! && exit $$darwin
	$(BIN)/lint-imports --no-logo

# mypy cannot follow pyproject.toml's package-dir, so it reads the packages through links.
build/typing/deltafin/%:
	@mkdir -p $(@D)
	@ln -sfn ../../../$* $@

# Keeps the packages in .venv. Without the stamp, the next run compiles the kernels again.
clean:
	rm -rf build dist *.egg-info .venv/deltafin-stamp
	rm -rf .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find $(PACKAGES) tests \( -name __pycache__ -o -name '*.so' \) -prune -exec rm -rf {} +

environment:
	@sh scripts/set_up.sh

dev-environment:
	@sh scripts/set_up.sh dev
