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

CREATE INDEX queuety_runs_name ON queuety_runs (name);

CREATE INDEX queuety_runs_name_status ON queuety_runs (name, status);

CREATE UNIQUE INDEX queuety_runs_key ON queuety_runs (key_digest, name);

CREATE INDEX queuety_runs_status ON queuety_runs (status);

CREATE INDEX queuety_runs_compensation ON queuety_runs (compensation);

CREATE INDEX queuety_runs_parent ON queuety_runs (parent_id);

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

ALTER TABLE queuety_signals ADD COLUMN signal_id LONGBLOB;

ALTER TABLE queuety_signals ADD COLUMN match_key BIGINT;

CREATE INDEX queuety_signals_match ON queuety_signals (run_id, consumed, name, match_key, number);

CREATE INDEX queuety_snapshots_owed ON queuety_snapshots (run_id, status, `position`);

ALTER TABLE queuety_relays ADD COLUMN format INTEGER;

ALTER TABLE queuety_chunks ADD COLUMN after_event BIGINT;

CREATE TABLE queuety_legs (
	run_id BIGINT NOT NULL,
	leg_id BIGINT NOT NULL,
	activation BIGINT NOT NULL,
	`position` INTEGER NOT NULL,
	status VARCHAR(8) NOT NULL,
	undo_window INTEGER NOT NULL,
	has_news BOOL NOT NULL,
	PRIMARY KEY (run_id, leg_id)
)ENGINE=InnoDB;

CREATE INDEX queuety_legs_news ON queuety_legs (run_id, has_news);

CREATE INDEX queuety_legs_leg ON queuety_legs (leg_id);

CREATE INDEX queuety_legs_status ON queuety_legs (run_id, status, activation, `position`);

CREATE TABLE queuety_held_signals (
	id BIGINT NOT NULL AUTO_INCREMENT,
	key_digest VARBINARY(32) NOT NULL,
	workflow VARBINARY(800) NOT NULL,
	name VARBINARY(800) NOT NULL,
	data LONGBLOB,
	signal_id LONGBLOB,
	token VARCHAR(32) NOT NULL,
	held_at BIGINT NOT NULL,
	expires_at BIGINT NOT NULL,
	check_at BIGINT NOT NULL,
	PRIMARY KEY (id)
)ENGINE=InnoDB;

CREATE INDEX queuety_held_signals_key ON queuety_held_signals (key_digest, workflow);

CREATE INDEX queuety_held_signals_check ON queuety_held_signals (check_at);

CREATE TABLE queuety_identity (
	id INTEGER NOT NULL,
	token VARCHAR(32) NOT NULL,
	shared_queue VARBINARY(800),
	shared_at BIGINT,
	PRIMARY KEY (id)
)ENGINE=InnoDB;

CREATE TABLE queuety_workers (
	id VARCHAR(32) NOT NULL,
	name LONGBLOB NOT NULL,
	queues LONGBLOB NOT NULL,
	format INTEGER NOT NULL,
	pool VARBINARY(800) NOT NULL,
	concurrency INTEGER NOT NULL,
	seen_at BIGINT NOT NULL,
	PRIMARY KEY (id)
)ENGINE=InnoDB;

CREATE TABLE queuety_limits (
	name VARBINARY(800) NOT NULL,
	declared LONGBLOB NOT NULL,
	override LONGBLOB NOT NULL,
	PRIMARY KEY (name)
)ENGINE=InnoDB;

CREATE TABLE queuety_allowances (
	id VARCHAR(32) NOT NULL,
	limit_name VARBINARY(800) NOT NULL,
	running INTEGER NOT NULL,
	waiting INTEGER NOT NULL,
	queued INTEGER NOT NULL,
	claims INTEGER NOT NULL,
	turns LONGBLOB NOT NULL,
	check_at BIGINT,
	PRIMARY KEY (id)
)ENGINE=InnoDB;

CREATE INDEX queuety_allowances_limit ON queuety_allowances (limit_name);

CREATE INDEX queuety_allowances_check ON queuety_allowances (check_at);

CREATE TABLE queuety_tickets (
	run_id BIGINT NOT NULL,
	number BIGINT NOT NULL,
	allowance VARCHAR(32) NOT NULL,
	limit_name VARBINARY(800) NOT NULL,
	job_id VARCHAR(48) NOT NULL,
	size INTEGER NOT NULL,
	status VARCHAR(8) NOT NULL,
	priority INTEGER NOT NULL,
	since BIGINT NOT NULL,
	turn BIGINT,
	line VARCHAR(32),
	share VARCHAR(32),
	PRIMARY KEY (run_id, number, allowance)
)ENGINE=InnoDB;

CREATE INDEX queuety_tickets_line ON queuety_tickets (line, since);

CREATE INDEX queuety_tickets_share ON queuety_tickets (share, turn);

CREATE INDEX queuety_tickets_queue ON queuety_tickets (allowance, status, priority, turn, since);

CREATE TABLE queuety_claims (
	ticket BIGINT NOT NULL,
	allowance VARCHAR(32) NOT NULL,
	claimed_at BIGINT,
	PRIMARY KEY (ticket, allowance)
)ENGINE=InnoDB;

CREATE INDEX queuety_claims_allowance ON queuety_claims (allowance, claimed_at);

CREATE TABLE queuety_debounces (
	id VARCHAR(32) NOT NULL,
	latest_run BIGINT,
	PRIMARY KEY (id)
)ENGINE=InnoDB;

CREATE INDEX queuety_debounces_run ON queuety_debounces (latest_run);

ALTER TABLE queuety_runs ADD COLUMN headers LONGBLOB;

ALTER TABLE queuety_workers ADD COLUMN key_names LONGBLOB;

CREATE TABLE queuety_hash_keys (
	key_name VARCHAR(8) NOT NULL,
	secret LONGBLOB NOT NULL,
	since BIGINT NOT NULL,
	PRIMARY KEY (key_name)
)ENGINE=InnoDB;

CREATE INDEX queuety_runs_key_start ON queuety_runs (idempotency_key(100));

CREATE INDEX queuety_runs_created ON queuety_runs (created_at);

CREATE TABLE queuety_search (
	run_id BIGINT NOT NULL,
	place INTEGER NOT NULL,
	term VARBINARY(16),
	PRIMARY KEY (run_id, place)
)ENGINE=InnoDB;

CREATE INDEX queuety_search_term ON queuety_search (term, run_id);
