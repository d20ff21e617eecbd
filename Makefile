.PHONY: setup up down lint test test-slow test-oldest soak outage

RUN = .venv/bin/
export PATH := $(PATH):$(CURDIR)/.tools/bin

# Tests mostly wait on servers, so more workers than cores pay off.
WORKERS ?= 6
PYTEST = $(RUN)pytest --numprocesses $(WORKERS) --dist worksteal

# Everything that the other targets need: the virtual environment, Postgres, Java and Kafka.
setup:
	@dev/environment.sh
	@$(RUN)python -m compileall -q relayd  # as an installed package is, even under PYTHONDONTWRITEBYTECODE
	@$(RUN)python -m dev.stack install

up: setup
	@$(RUN)python -m dev.stack up

down:
	@test ! -d .stack || $(RUN)python -m dev.stack down

lint: setup
	$(RUN)ruff check
	$(RUN)ruff format --check
	$(RUN)mypy
	$(RUN)lint-imports

test: lint
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: setup
	$(PYTEST) -m slow $(ARGS)

test-oldest: setup
	POSTGRES_VERSION=14 $(RUN)python -m dev.stack install
	POSTGRES_VERSION=14 $(PYTEST) -m "core and not slow" -k "not at_least_once" $(ARGS)

soak: setup
	$(RUN)python -m tests.faults.soak $(if $(DURATION),--duration $(DURATION)) $(if $(SEED),--seed $(SEED)) \
		$(if $(FAULTS),--faults $(FAULTS)) $(ARGS)

outage: setup
	$(RUN)python -m tests.faults.outage $(if $(DURATION),--duration $(DURATION)) $(ARGS)

# make bench [ROWS=headline,tls] [ONLY=relayd,discard] [RUNS=1] [SCALE=0.2] [RECORD=1]
.PHONY: bench
bench: setup
	@uv run --quiet --group bench python -m dev.bench $(if $(ROWS),--rows "$(ROWS)") $(if $(ONLY),--only "$(ONLY)") \
		$(if $(RUNS),--runs $(RUNS)) $(if $(SCALE),--scale $(SCALE)) $(if $(filter-out 0,$(RECORD)),--record)

.PHONY: demo
demo: setup
	@$(RUN)python -m dev.demo
