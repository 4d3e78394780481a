# Every target sets up what it needs under .venv and .cache. Only Python 3.11+, make and git must be there.
PYTHON ?= python3
SHARED ?= ../shared
JOBS ?= 3
BIN := .venv/bin
CASE_AREAS := ledger counts engine workloads planning placement telemetry schedule batch nodes providers replicas route train
WITH_SERVERS := live test_chart.py test_exporters.py test_page.py test_serve.py test_wire.py router/test_envoy.py \
	router/test_envoy_features.py router/test_kv_events.py router/test_polling.py router/test_protocol.py training/test_webhook.py

.PHONY: demo test test-fast lint acceptance bench soak fuzz lock clean bytecode

demo: .venv/.runtime
	$(BIN)/gpuledger report --demo

# Tests spend much of their time waiting for servers, so there is one more process than a small machine has cores.
test: .venv/.dev bytecode
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile $(ARGS)

# What starts no server, with fewer random examples.
test-fast: .venv/.dev bytecode
	$(BIN)/pytest --quiet --numprocesses auto --hypothesis-profile quick $(addprefix --ignore tests/,$(WITH_SERVERS)) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Acceptance cases that are kept outside this repository, in $(SHARED).
acceptance: .venv/.dev bytecode
	SHARED=$(abspath $(SHARED)) $(BIN)/pytest -m shared
	KUBECONFIG=/dev/null KUBERNETES_SERVICE_HOST= $(BIN)/python $(SHARED)/run-cases --command "'$(CURDIR)/$(BIN)/gpuledger'" $(addprefix $(SHARED)/cases/,$(CASE_AREAS))

bench: .venv/.dev bytecode
	$(BIN)/python -m bench $(ARGS)

soak: .venv/.dev bytecode
	$(BIN)/python -m bench.soak $(ARGS)

# Ten minutes for each parser. ARGS="quantities --seconds 60" chooses among them.
fuzz: .venv/.dev
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[fuzz]'
	nice -n 19 $(BIN)/python -m tests.fuzz $(ARGS)

# Pin the newest versions that pyproject.toml allows.
lock:
	rm -rf .cache/lock && $(PYTHON) -m venv .cache/lock
	.cache/lock/bin/pip install --quiet --editable '.[dev]'
	.cache/lock/bin/pip freeze --exclude-editable > constraints.txt

clean:
	rm -rf .venv .cache dist

# pip compiles what it installs, but not an editable package.
bytecode: .venv/.runtime
	@$(BIN)/python -m compileall -q src

.venv/.runtime: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
