# Example Prometheus alert rules. Each alert has a section of the same name in docs/runbook.rst.
# tests/test_alerts.py has Prometheus evaluate each, both firing and quiet.
# They expect the scrape job to be named "queuety", and the default lease and republish interval.
groups:
  - name: queuety
    rules:
      - alert: QueuetyMetricsMissing
        expr: up{job="queuety"} == 0 or absent(up{job="queuety"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Workflow metrics are not being scraped, so no other workflow alert can fire.

      - alert: QueuetyDatabaseDown
        expr: queuety_database_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The workflow tables cannot be read.

      - alert: QueuetyRelayDown
        expr: queuety_relay_heartbeat_age_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No relay is alive, so timers do not fire and lost work is not recovered.

      - alert: QueuetyJobsUnpublished
        expr: queuety_outbox_oldest_due_age_seconds{stage="unpublished"} > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A due job has waited {{ $value | humanizeDuration }} to reach the broker."

      - alert: QueuetyJobsUnclaimed
        expr: queuety_outbox_oldest_due_age_seconds{stage="unclaimed"} > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A published job has waited {{ $value | humanizeDuration }} for a worker."

      # A job is not counted while a worker looks at it, and one such scrape must not restart the five minutes.
      - alert: QueuetyHandlerMissing
        expr: max_over_time(queuety_missing_handler_jobs[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} jobs wait for a worker that has {{ $labels.handler }}, and fail after an hour."

      - alert: QueuetyRunsStalled
        expr: queuety_unfinished_runs{cause="no_consumer"} > 0 or queuety_unfinished_runs{cause="handler_missing"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} runs have no worker that can take their step ({{ $labels.cause }})."

      - alert: QueuetyTimersOverdue
        expr: queuety_overdue_timers > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} delays, back-offs, time-outs or deadlines are late."

      - alert: QueuetyLeasesExpired
        expr: queuety_expired_leases > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} jobs lost their worker and have not been taken back."

      # The condition is on the age, and the value is the run's id.
      - alert: QueuetyHandlerHung
        expr: queuety_longest_attempt_run_id and queuety_longest_attempt_seconds > 1800
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.handler }} has been running for over 30 minutes in run {{ printf "%.0f" $value }}.'

      - alert: QueuetyLimitClosed
        expr: queuety_limit_waiting > 0 and queuety_limit_concurrency == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The limit {{ $labels.limit }} is set to 0, and {{ $value }} jobs or runs wait for it."

      - alert: QueuetyLimitBacklog
        expr: queuety_limit_longest_wait_seconds > 900 unless queuety_limit_concurrency == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A job or run has waited {{ $value | humanizeDuration }} for the limit {{ $labels.limit }}."

      - alert: QueuetyCompensationFailed
        expr: queuety_failed_compensations > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} runs of {{ $labels.name }} could not be undone."

      # Failed runs stay until they are purged, so this looks at the rise. The second line
      # covers a workflow whose very first runs fail.
      - alert: QueuetyRunsFailing
        expr: |
          queuety_runs{status="failed"} - min_over_time(queuety_runs{status="failed"}[15m]) > 0
          or (queuety_runs{status="failed"} > 0 unless queuety_runs{status="failed"} offset 15m)
            and ignoring (name, status) queuety_database_up offset 15m == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} more runs of {{ $labels.name }} have failed in the last 15 minutes."
