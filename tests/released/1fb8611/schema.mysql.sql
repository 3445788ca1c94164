CREATE TABLE queuety_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT queuety_version_pkc PRIMARY KEY (version_num)
);

CREATE TABLE queuety_artifacts (
	run_id BIGINT NOT NULL,
	name VARBINARY(800) NOT NULL,
	kind VARBINARY(800) NOT NULL,
	`body` LONGBLOB NOT NULL,
	step_name VARBINARY(800),
	updated_at BIGINT NOT NULL,
	PRIMARY KEY (run_id, name)
)ENGINE=InnoDB;

CREATE TABLE queuety_blobs (
	run_id BIGINT NOT NULL,
	digest VARCHAR(64) NOT NULL,
	part INTEGER NOT NULL,
	content LONGBLOB NOT NULL,
	PRIMARY KEY (run_id, digest, part)
)ENGINE=InnoDB;

CREATE TABLE queuety_branches (
	run_id BIGINT NOT NULL,
	`position` INTEGER NOT NULL,
	item LONGBLOB,
	output LONGBLOB,
	error LONGBLOB,
	PRIMARY KEY (run_id, `position`)
)ENGINE=InnoDB;

CREATE TABLE queuety_chunks (
	run_id BIGINT NOT NULL,
	step INTEGER NOT NULL,
	activation BIGINT NOT NULL,
	number BIGINT NOT NULL,
	content LONGBLOB NOT NULL,
	PRIMARY KEY (run_id, step, activation, number)
)ENGINE=InnoDB;

CREATE TABLE queuety_events (
	run_id BIGINT NOT NULL,
	number BIGINT NOT NULL,
	kind VARCHAR(32) NOT NULL,
	created_at BIGINT NOT NULL,
	details LONGBLOB NOT NULL,
	PRIMARY KEY (run_id, number)
)ENGINE=InnoDB;

CREATE TABLE queuety_lanes (
	queue VARBINARY(800) NOT NULL,
	priority VARCHAR(8) NOT NULL,
	probed_at BIGINT NOT NULL,
	unanswered INTEGER NOT NULL,
	PRIMARY KEY (queue, priority)
)ENGINE=InnoDB;

CREATE TABLE queuety_outbox (
	run_id BIGINT NOT NULL,
	id VARCHAR(48) NOT NULL,
	kind VARCHAR(12) NOT NULL,
	status VARCHAR(8) NOT NULL,
	check_at BIGINT NOT NULL,
	due_at BIGINT NOT NULL,
	attempt INTEGER NOT NULL,
	queue VARBINARY(800) NOT NULL,
	priority VARCHAR(8) NOT NULL,
	task_number BIGINT NOT NULL,
	details LONGBLOB NOT NULL,
	claim BIGINT,
	worker LONGBLOB,
	task_id LONGBLOB,
	progress LONGBLOB,
	PRIMARY KEY (run_id, id)
)ENGINE=InnoDB;

CREATE INDEX queuety_outbox_check ON queuety_outbox (status, check_at);

CREATE TABLE queuety_relays (
	name VARBINARY(800) NOT NULL,
	seen_at BIGINT NOT NULL,
	PRIMARY KEY (name)
)ENGINE=InnoDB;

CREATE TABLE queuety_runs (
	id BIGINT NOT NULL AUTO_INCREMENT,
	name VARBINARY(800) NOT NULL,
	status VARCHAR(24) NOT NULL,
	compensation VARCHAR(12),
	revision BIGINT NOT NULL,
	step INTEGER NOT NULL,
	step_name VARBINARY(800),
	total_steps INTEGER NOT NULL,
	definition_hash VARCHAR(64) NOT NULL,
	definition_version VARBINARY(800),
	key_digest VARBINARY(32) NOT NULL,
	idempotency_key LONGBLOB,
	parent_id BIGINT,
	error LONGBLOB,
	state LONGBLOB NOT NULL,
	ledger LONGBLOB NOT NULL,
	created_at BIGINT NOT NULL,
	finished_at BIGINT,
	PRIMARY KEY (id)
)ENGINE=InnoDB;

CREATE INDEX queuety_runs_parent ON queuety_runs (parent_id);

CREATE UNIQUE INDEX queuety_runs_key ON queuety_runs (key_digest, name);

CREATE INDEX queuety_runs_name ON queuety_runs (name);

CREATE INDEX queuety_runs_compensation ON queuety_runs (compensation);

CREATE INDEX queuety_runs_status ON queuety_runs (status);

CREATE INDEX queuety_runs_name_status ON queuety_runs (name, status);

CREATE TABLE queuety_signals (
	run_id BIGINT NOT NULL,
	number BIGINT NOT NULL,
	id_digest VARBINARY(32) NOT NULL,
	name VARBINARY(800) NOT NULL,
	data LONGBLOB NOT NULL,
	rejects BOOL NOT NULL,
	consumed BOOL NOT NULL,
	PRIMARY KEY (run_id, number)
)ENGINE=InnoDB;

CREATE UNIQUE INDEX queuety_signals_id ON queuety_signals (run_id, id_digest);

CREATE INDEX queuety_signals_waiting ON queuety_signals (run_id, consumed, number);

CREATE TABLE queuety_snapshots (
	run_id BIGINT NOT NULL,
	`position` BIGINT NOT NULL,
	status VARCHAR(8) NOT NULL,
	step_name VARBINARY(800) NOT NULL,
	handler VARBINARY(800) NOT NULL,
	state LONGBLOB NOT NULL,
	error LONGBLOB,
	PRIMARY KEY (run_id, `position`)
)ENGINE=InnoDB;

CREATE TABLE queuety_watches (
	run_id BIGINT NOT NULL,
	target_id BIGINT NOT NULL,
	wake LONGBLOB NOT NULL,
	PRIMARY KEY (run_id, target_id)
)ENGINE=InnoDB;

CREATE INDEX queuety_watches_target ON queuety_watches (target_id);
