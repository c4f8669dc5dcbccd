# For `promtool test rules`. Each alert is quiet after 20 minutes, and fires after 50.
rule_files: [../../docs/monitoring/alerts.yml]
# Prometheus scrapes once a minute by default, and evaluates its rules between the scrapes.
evaluation_interval: 15s
tests:
  - interval: 1m
    input_series:
      - { series: 'idempotent_held_keys{job="shop"}', values: '0x20 3x40' }
    alert_rule_test:
      - { alertname: IdempotentKeysHeld, eval_time: 20m, exp_alerts: [] }
      - alertname: IdempotentKeysHeld
        eval_time: 50m
        exp_alerts:
          - exp_labels: { job: shop, severity: warning }
            exp_annotations:
              summary: Keys or tasks are waiting for a person. Settle them at the dashboard.
  - interval: 1m
    input_series:
      - { series: 'idempotent_tasks_due{job="shop"}', values: '0x20 5+5x40' }
    alert_rule_test:
      - { alertname: IdempotentTasksBehind, eval_time: 20m, exp_alerts: [] }
      - alertname: IdempotentTasksBehind
        eval_time: 50m
        exp_alerts:
          - exp_labels: { job: shop, severity: warning }
            exp_annotations:
              summary: Tasks are due, and their number is not falling. Add servers, or raise their concurrency.
  - interval: 1m
    input_series:
      - { series: 'idempotent_runs_total{job="shop",result="success"}', values: '0+10x60' }
      - { series: 'idempotent_runs_total{job="shop",result="4xx"}', values: '0+10x60' }
      - { series: 'idempotent_runs_total{job="shop",result="5xx"}', values: '0x20 0+5x40' }
    alert_rule_test:
      - { alertname: IdempotentWorkFailing, eval_time: 20m, exp_alerts: [] }
      - alertname: IdempotentWorkFailing
        eval_time: 50m
        exp_alerts:
          - exp_labels: { job: shop, severity: critical }
            exp_annotations:
              summary: Over 5% of the runs end in an unknown outcome. Mend what the work calls.
  - interval: 1m
    input_series:
      - { series: 'idempotent_lost_leases_total{job="shop",at="start"}', values: '0+1x60' }
      - { series: 'idempotent_lost_leases_total{job="shop",at="save"}', values: '0x40 1x20' }
    alert_rule_test:
      - { alertname: IdempotentLeaseLost, eval_time: 20m, exp_alerts: [] }
      - alertname: IdempotentLeaseLost
        eval_time: 50m
        exp_alerts:
          - exp_labels: { job: shop, severity: warning }
            exp_annotations:
              summary: Work may have run twice. Search the dashboard for the record in the log.
  - interval: 1m
    input_series:
      - { series: 'idempotent_dropped_writes_total{job="shop",reason="store"}', values: '0x40 1x20' }
    alert_rule_test:
      - { alertname: IdempotentWriteDropped, eval_time: 20m, exp_alerts: [] }
      - alertname: IdempotentWriteDropped
        eval_time: 50m
        exp_alerts:
          - exp_labels: { job: shop, severity: critical }
            exp_annotations:
              summary: A result was never saved. Mend the store, then look for held keys.
  - interval: 1m
    input_series:
      - { series: 'idempotent_unprotected_runs_total{job="shop",reason="no-key"}', values: '0+1x60' }
      - { series: 'idempotent_unprotected_runs_total{job="shop",reason="store-error"}', values: '0x40 1x20' }
    alert_rule_test:
      - { alertname: IdempotentRanUnprotected, eval_time: 20m, exp_alerts: [] }
      - alertname: IdempotentRanUnprotected
        eval_time: 50m
        exp_alerts:
          - exp_labels: { job: shop, severity: warning }
            exp_annotations:
              summary: Work ran with no record. Check for duplicates.
  - interval: 1m
    input_series:
      - { series: 'idempotent_store_up{job="shop"}', values: '1x18 0 1x20 0x20' }
    alert_rule_test:
      - { alertname: IdempotentStoreDown, eval_time: 20m, exp_alerts: [] }
      - alertname: IdempotentStoreDown
        eval_time: 50m
        exp_alerts:
          - exp_labels: { job: shop, severity: critical }
            exp_annotations:
              summary: The store is down, full, read-only or set to evict. Nothing new runs.
  - interval: 1m
    input_series:
      - { series: 'idempotent_requests_total{job="shop",outcome="ran"}', values: '0+9x60' }
      - { series: 'idempotent_requests_total{job="shop",outcome="record-unreadable"}', values: '0x40 1x20' }
    alert_rule_test:
      - { alertname: IdempotentNeedsAFix, eval_time: 20m, exp_alerts: [] }
      - alertname: IdempotentNeedsAFix
        eval_time: 50m
        exp_alerts:
          - exp_labels: { job: shop, severity: critical }
            exp_annotations:
              summary: Requests are refused, and no retry will help. The log names the fix.
  # A failover's minute of refusals pages nobody. Refusals that go on do, though the probe passes.
  - interval: 1m
    input_series:
      - { series: 'idempotent_store_up{job="shop"}', values: '1x60' }
      - { series: 'idempotent_requests_total{job="shop",outcome="store-unavailable"}', values: '0x10 5 9x28 10+5x20' }
    alert_rule_test:
      - { alertname: IdempotentStoreDown, eval_time: 14m, exp_alerts: [] }
      - { alertname: IdempotentStoreDown, eval_time: 15m, exp_alerts: [] }
      - { alertname: IdempotentStoreDown, eval_time: 16m, exp_alerts: [] }
      - { alertname: IdempotentStoreDown, eval_time: 20m, exp_alerts: [] }
      - alertname: IdempotentStoreDown
        eval_time: 50m
        exp_alerts:
          - exp_labels: { job: shop, severity: critical }
            exp_annotations:
              summary: The store is down, full, read-only or set to evict. Nothing new runs.
