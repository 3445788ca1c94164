CREATE TABLE queuety_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT queuety_version_pkc PRIMARY KEY (version_num)
);

CREATE TABLE queuety_artifacts (
	run_id BIGINT NOT NULL,
	name BLOB NOT NULL,
	kind BLOB NOT NULL,
	body BLOB NOT NULL,
	step_name BLOB,
	updated_at BIGINT NOT NULL,
	PRIMARY KEY (run_id, name)
);

CREATE TABLE queuety_blobs (
	run_id BIGINT NOT NULL,
	digest VARCHAR(64) NOT NULL,
	part INTEGER NOT NULL,
	content BLOB NOT NULL,
	PRIMARY KEY (run_id, digest, part)
);

CREATE TABLE queuety_branches (
	run_id BIGINT NOT NULL,
	position INTEGER NOT NULL,
	item BLOB,
	output BLOB,
	error BLOB,
	PRIMARY KEY (run_id, position)
);

CREATE TABLE queuety_chunks (
	run_id BIGINT NOT NULL,
	step INTEGER NOT NULL,
	activation BIGINT NOT NULL,
	number BIGINT NOT NULL,
	content BLOB NOT NULL,
	PRIMARY KEY (run_id, step, activation, number)
);

CREATE TABLE queuety_events (
	run_id BIGINT NOT NULL,
	number BIGINT NOT NULL,
	kind VARCHAR(32) NOT NULL,
	created_at BIGINT NOT NULL,
	details BLOB NOT NULL,
	PRIMARY KEY (run_id, number)
);

CREATE TABLE queuety_lanes (
	queue BLOB NOT NULL,
	priority VARCHAR(8) NOT NULL,
	probed_at BIGINT NOT NULL,
	unanswered INTEGER NOT NULL,
	PRIMARY KEY (queue, priority)
);

CREATE TABLE queuety_outbox (
	run_id BIGINT NOT NULL,
	id VARCHAR(48) NOT NULL,
	kind VARCHAR(12) NOT NULL,
	status VARCHAR(8) NOT NULL,
	check_at BIGINT NOT NULL,
	due_at BIGINT NOT NULL,
	attempt INTEGER NOT NULL,
	queue BLOB NOT NULL,
	priority VARCHAR(8) NOT NULL,
	task_number BIGINT NOT NULL,
	details BLOB NOT NULL,
	claim BIGINT,
	worker BLOB,
	task_id BLOB,
	progress BLOB,
	PRIMARY KEY (run_id, id)
);

CREATE INDEX queuety_outbox_check ON queuety_outbox (status, check_at);

CREATE TABLE queuety_relays (
	name BLOB NOT NULL,
	seen_at BIGINT NOT NULL,
	PRIMARY KEY (name)
);

CREATE TABLE queuety_runs (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	name BLOB NOT NULL,
	status VARCHAR(24) NOT NULL,
	compensation VARCHAR(12),
	revision BIGINT NOT NULL,
	step INTEGER NOT NULL,
	step_name BLOB,
	total_steps INTEGER NOT NULL,
	definition_hash VARCHAR(64) NOT NULL,
	definition_version BLOB,
	key_digest BLOB NOT NULL,
	idempotency_key BLOB,
	parent_id BIGINT,
	error BLOB,
	state BLOB NOT NULL,
	ledger BLOB NOT NULL,
	created_at BIGINT NOT NULL,
	finished_at BIGINT
);

CREATE UNIQUE INDEX queuety_runs_key ON queuety_runs (key_digest, name);

CREATE INDEX queuety_runs_compensation ON queuety_runs (compensation);

CREATE INDEX queuety_runs_name ON queuety_runs (name);

CREATE INDEX queuety_runs_parent ON queuety_runs (parent_id);

CREATE INDEX queuety_runs_status ON queuety_runs (status);

CREATE INDEX queuety_runs_name_status ON queuety_runs (name, status);

CREATE TABLE queuety_signals (
	run_id BIGINT NOT NULL,
	number BIGINT NOT NULL,
	id_digest BLOB NOT NULL,
	name BLOB NOT NULL,
	data BLOB NOT NULL,
	rejects BOOLEAN NOT NULL,
	consumed BOOLEAN NOT NULL,
	PRIMARY KEY (run_id, number)
);

CREATE INDEX queuety_signals_waiting ON queuety_signals (run_id, consumed, number);

CREATE UNIQUE INDEX queuety_signals_id ON queuety_signals (run_id, id_digest);

CREATE TABLE queuety_snapshots (
	run_id BIGINT NOT NULL,
	position BIGINT NOT NULL,
	status VARCHAR(8) NOT NULL,
	step_name BLOB NOT NULL,
	handler BLOB NOT NULL,
	state BLOB NOT NULL,
	error BLOB,
	PRIMARY KEY (run_id, position)
);

CREATE TABLE queuety_watches (
	run_id BIGINT NOT NULL,
	target_id BIGINT NOT NULL,
	wake BLOB NOT NULL,
	PRIMARY KEY (run_id, target_id)
);

CREATE INDEX queuety_watches_target ON queuety_watches (target_id);
