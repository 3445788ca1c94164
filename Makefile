PYTHON ?= python3
# More processes than cores, because many tests wait for a lease or a server.
# Work stealing keeps a file's tests together, so fewer processes start its servers and workers.
PYTEST_ARGS ?= -n 6 --dist worksteal

.PHONY: test test-slow test-upgrade test-all-databases test-oldest test-pythons test-djangos lint docs proof chaos cluster soak bench demo demo-agent demo-django clean

test: .venv/installed
	.venv/bin/pytest $(PYTEST_ARGS) -m 'not slow'

# What `make test` leaves out to stay short. Run it before a release.
test-slow: .venv/installed
	.venv/bin/pytest $(PYTEST_ARGS) -m slow

# `make test` runs a test on MariaDB alone, unless the test checks SQL, locking or migrations.
test-all-databases: .venv/installed
	.venv/bin/pytest $(PYTEST_ARGS) --all-databases

# What the released commits stored and made public. `make test` runs these too.
test-upgrade: .venv/installed
	.venv/bin/pytest tests/released

# The core of the suite, on the oldest releases that setup.cfg allows. Run it before a release.
CORE = steps state attempts compensation control idempotency callers_transaction migrations parallel delays \
	child_workflows signals transactional task_step tasks sagas options results kit round_trips secrecy privacy parsing
test-oldest: PYTEST_ARGS = -n 2 --dist worksteal
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest $(PYTEST_ARGS) -k 'not mysql' $(foreach name,$(CORE),$(shell find tests -name test_$(name).py))

# The suite on the oldest and the newest Python that we support. Conda-forge supplies them, through micromamba.
PYTHONS ?= 3.10 3.14
TESTS ?= tests
test-pythons: $(foreach version,$(PYTHONS),.venv-$(version)/installed)
	for version in $(PYTHONS); do .venv-$$version/bin/pytest $(PYTEST_ARGS) -m 'not slow' $(TESTS) || exit; done

# The Django tests on the maintained releases that need a newer Python. `make test` has the oldest, 5.2.
DJANGOS ?= 6.0 6.1
test-djangos: .venv-3.14/installed
	for version in $(DJANGOS); do \
		.venv-3.14/bin/python -m pip install --quiet "Django==$$version.*" && \
		.venv-3.14/bin/pytest $(PYTEST_ARGS) tests/contrib || exit; \
	done

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The manual, at build/docs/index.html. It reads every page afresh, so that no broken link is missed.
docs: .venv-docs/installed
	.venv-docs/bin/python -m sphinx -W -E -q docs build/docs

# The long form of the generated tests. Another seed: make proof SEED=7
SEED ?= 1
proof: .venv/installed
	QUEUETY_SEED=$(SEED) QUEUETY_EXAMPLES=300 QUEUETY_STORMS=24 QUEUETY_RACES=10 QUEUETY_SIGNAL_RACES=1000 \
		QUEUETY_CANVASES=2000 \
		.venv/bin/pytest $(PYTEST_ARGS) tests/proof tests/engine/transaction/test_signal_races.py tests/canvas/test_oracle.py

# Options: make chaos CHAOS_ARGS='--seed 7 --runs 1000 --faults 30 --database mariadb --broker rabbitmq'
chaos: .venv/installed
	.venv/bin/python -m tests.chaos $(CHAOS_ARGS)

# Needs Debian's galera-4 and haproxy besides. Options: make cluster CLUSTER_ARGS='galera --runs 300 --failovers 5'
cluster: .venv/installed
	.venv/bin/python -m tests.cluster $(CLUSTER_ARGS)

# Options: make soak SOAK_ARGS='--steps 10000'
soak: .venv/installed
	.venv/bin/python -m tests.chaos.soak $(SOAK_ARGS)

# Another example: make demo EXAMPLE=order_saga
# Needs no server. To use real ones: make demo DATABASE_URL=mysql+pymysql://... BROKER_URL=redis://...
# Make hands both to the demo in its environment, which keeps passwords out of the echoed command.
demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py $(EXAMPLE)

# The FastAPI example, at http://127.0.0.1:8000/. It takes the same two URLs, and needs its own database.
demo-agent: .venv-demo/installed
	.venv-demo/bin/python -m pip install --quiet fastapi uvicorn aiosqlite aiomysql greenlet
	cd examples && ../.venv-demo/bin/python -m fastapi_agent

# The Django example, at http://127.0.0.1:8000/admin/. It needs no server.
demo-django: .venv-demo/installed
	.venv-demo/bin/python -m pip install --quiet --editable '.[django,dashboard]'
	.venv-demo/bin/python examples/django_shop/run.py

# Each takes some minutes, and needs the machine to itself. A peer that is not installed is left out.
BENCHMARKS ?= compare processes canvas ceiling bulk fitting scale search fan_out legs limits lasting waits dashboard scrape purge
bench: .venv-bench/installed
	for name in $(BENCHMARKS); do .venv-bench/bin/python -m benchmarks.$$name || exit; done

clean:
	rm -rf .venv .venv-* build dist *.egg-info

.venv/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable '.[test]'
	touch $@

# It needs a compiler, so `make test` skips its tests unless it is there.
.venv/mysqlclient-installed: .venv/installed
	.venv/bin/python -m pip install --quiet mysqlclient
	touch $@

.venv-demo/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet --editable .
	touch $@

.venv-docs/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/python -m pip install --quiet --editable '.[docs]'
	touch $@

.venv-oldest/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --editable . pytest pytest-timeout pytest-xdist \
		'celery==5.4.0' 'kombu==5.4.*' 'SQLAlchemy==2.0.0' 'alembic==1.12.0' 'pytimeparse2==1.7.0' 'cronsim==2.6' \
		hypothesis 'pydantic==2.7.0' 'cryptography==42.0.0' 'sentry-sdk==2.0.0' 'gevent==24.2.1' \
		'opentelemetry-sdk==1.20.0' 'opentelemetry-instrumentation-celery==0.41b0' 'setuptools<81' \
		'prometheus_client==0.20.0' 'Flask==2.3.3' 'waitress==3.0.0'
	touch $@

.venv-3.%/installed: setup.cfg pyproject.toml
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge python=3.$* pip
	$(@D)/bin/python -m pip install --quiet --editable '.[test]'
	touch $@

.venv-bench/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable '.[dashboard,encryption,metrics]' matplotlib opentelemetry-sdk
	-.venv-bench/bin/python -m pip install --quiet mysqlclient
	-.venv-bench/bin/python -m pip install --quiet dbos
	-.venv-bench/bin/python -m pip install --quiet temporalio
	touch $@
