# For `promtool test rules`. Each alert is quiet after 20 minutes, and fires after 50.
rule_files: [../../docs/monitoring/alerts.yml]
tests:
  - input_series:
      - { series: 'idempotent_held_keys{job="shop"}', values: '0x20 3x40' }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: [] }
      - expr: 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 50m
        exp_samples: [{ labels: '{alertname="IdempotentKeysHeld"}', value: 1 }]
  - input_series:
      - { series: 'idempotent_tasks_due{job="shop"}', values: '0x20 5+5x40' }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: [] }
      - expr: 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 50m
        exp_samples: [{ labels: '{alertname="IdempotentTasksBehind"}', value: 1 }]
  - input_series:
      - { series: 'idempotent_runs_total{job="shop",result="success"}', values: '0+10x60' }
      - { series: 'idempotent_runs_total{job="shop",result="4xx"}', values: '0+10x60' }
      - { series: 'idempotent_runs_total{job="shop",result="5xx"}', values: '0x20 0+5x40' }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: [] }
      - expr: 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 50m
        exp_samples: [{ labels: '{alertname="IdempotentWorkFailing"}', value: 1 }]
  - input_series:
      - { series: 'idempotent_lost_leases_total{job="shop",at="start"}', values: '0+1x60' }
      - { series: 'idempotent_lost_leases_total{job="shop",at="save"}', values: '0x40 1x20' }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: [] }
      - expr: 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 50m
        exp_samples: [{ labels: '{alertname="IdempotentLeaseLost"}', value: 1 }]
  - input_series:
      - { series: 'idempotent_dropped_writes_total{job="shop",reason="store"}', values: '0x40 1x20' }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: [] }
      - expr: 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 50m
        exp_samples: [{ labels: '{alertname="IdempotentWriteDropped"}', value: 1 }]
  - input_series:
      - { series: 'idempotent_unprotected_runs_total{job="shop",reason="no-key"}', values: '0+1x60' }
      - { series: 'idempotent_unprotected_runs_total{job="shop",reason="store-error"}', values: '0x40 1x20' }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: [] }
      - expr: 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 50m
        exp_samples: [{ labels: '{alertname="IdempotentRanUnprotected"}', value: 1 }]
  - input_series:
      - { series: 'idempotent_store_up{job="shop"}', values: '1x18 0 1x20 0x20' }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: [] }
      - expr: 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 50m
        exp_samples: [{ labels: '{alertname="IdempotentStoreDown"}', value: 1 }]
  - input_series:
      - { series: 'idempotent_requests_total{job="shop",outcome="ran"}', values: '0+9x60' }
      - { series: 'idempotent_requests_total{job="shop",outcome="record-unreadable"}', values: '0x40 1x20' }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: [] }
      - expr: 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 50m
        exp_samples: [{ labels: '{alertname="IdempotentNeedsAFix"}', value: 1 }]
