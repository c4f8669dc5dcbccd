# Prometheus alert rules. Name this file under `rule_files`.
groups:
  - name: idempotent
    rules:
      - alert: IdempotentKeysHeld
        expr: max by (job, prefix) (idempotent_held_keys) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Keys or tasks are waiting for a person. Settle them at the dashboard.
      - alert: IdempotentTasksBehind
        expr: max by (job, prefix) (idempotent_tasks_due) > 0 and deriv(max by (job, prefix) (idempotent_tasks_due)[15m:1m]) >= 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Tasks are due, and their number is not falling. Add servers, or raise their concurrency.
      - alert: IdempotentWorkFailing
        expr: sum by (job, operation) (rate(idempotent_runs_total{result="5xx"}[5m])) / sum by (job, operation) (rate(idempotent_runs_total[5m])) > 0.05
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Over 5% of the runs end in an unknown outcome. Mend what the work calls.
      - alert: IdempotentLeaseLost
        expr: sum by (job) (increase(idempotent_lost_leases_total{at!="start"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Work may have run twice. Search the dashboard for the record in the log.
      - alert: IdempotentWriteDropped
        expr: sum by (job) (increase(idempotent_dropped_writes_total[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: A result was never saved. Mend the store, then look for held keys.
      - alert: IdempotentRanUnprotected
        expr: sum by (job) (increase(idempotent_unprotected_runs_total{reason="store-error"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Work ran with no record. Check for duplicates.
      - alert: IdempotentStoreDown
        # A rate needs several scrapes. The offset keeps a short failover from filling the `for`.
        expr: >-
          min by (job) (idempotent_store_up) == 0 or (
            sum by (job) (rate(idempotent_requests_total{outcome="store-unavailable"}[3m])) > 0 and
            sum by (job) (rate(idempotent_requests_total{outcome="store-unavailable"}[3m] offset 2m)) > 0
          )
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: The store is down, full, read-only or set to evict. Nothing new runs.
      - alert: IdempotentNeedsAFix
        expr: sum by (job) (increase(idempotent_requests_total{outcome=~"not-configured|record-unreadable"}[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: Requests are refused, and no retry will help. The log names the fix.
