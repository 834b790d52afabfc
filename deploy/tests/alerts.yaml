# For `promtool test rules`. In each test the job `bad` must raise the alert, and the job `good` must not.
rule_files: [../helm/baton/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'baton_router_worker_healthy{job="bad", instance="r", role="decode"}', values: 0x10}
      - {series: 'baton_router_worker_healthy{job="bad", instance="r", role="prefill"}', values: 1x10}
      - {series: 'baton_router_worker_healthy{job="good", instance="r", role="decode", worker="a"}', values: 0x10}
      - {series: 'baton_router_worker_healthy{job="good", instance="r", role="decode", worker="b"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 1m, alertname: BatonNoDecodeWorker}
      - eval_time: 3m
        alertname: BatonNoDecodeWorker
        exp_alerts:
          - exp_labels: {severity: critical, job: bad, instance: r}
            exp_annotations: {summary: Router r has no healthy decode worker. `baton status` says why.}
  - interval: 1m
    input_series:
      - {series: 'baton_router_worker_healthy{job="bad", instance="r", worker="url"}', values: 0x10}
      - {series: 'baton_router_worker_healthy{job="bad", instance="r", worker="name"}', values: 2x10}
      - {series: 'baton_router_discovered_workers{job="bad", instance="r", worker="name"}', values: 3x10}
      - {series: 'baton_router_worker_healthy{job="good", worker="url"}', values: 1x10}
      - {series: 'baton_router_worker_healthy{job="good", worker="empty"}', values: 0x10}
      - {series: 'baton_router_discovered_workers{job="good", worker="empty"}', values: 0x10}
    alert_rule_test:
      - eval_time: 6m
        alertname: BatonWorkerDown
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, instance: r, worker: url}
            exp_annotations: {summary: Router r cannot use a worker at url. `baton status` says why.}
          - exp_labels: {severity: warning, job: bad, instance: r, worker: name}
            exp_annotations: {summary: Router r cannot use a worker at name. `baton status` says why.}
  - interval: 1m
    input_series:
      - {series: 'baton_requests_total{job="bad", component="router", outcome="failed"}', values: 0+6x20}
      - {series: 'baton_requests_total{job="bad", component="router", outcome="stop"}', values: 0+94x20}
      - {series: 'baton_requests_total{job="good", component="router", outcome="failed"}', values: 0+4x20}
      - {series: 'baton_requests_total{job="good", component="router", outcome="stop"}', values: 0+96x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: BatonRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, job: bad}
            exp_annotations: {summary: More than 5% of requests fail or are refused.}
  - interval: 1m
    input_series:
      - {series: 'baton_time_to_first_token_seconds_bucket{job="bad", component="router", le="5"}', values: 0+85x20}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="bad", component="router", le="10"}', values: 0+100x20}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="bad", component="router", le="+Inf"}', values: 0+100x20}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="good", component="router", le="5"}', values: 0+95x20}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="good", component="router", le="10"}', values: 0+100x20}
      - {series: 'baton_time_to_first_token_seconds_bucket{job="good", component="router", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: BatonSlowFirstToken
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations: {summary: One request in ten waits more than 5 s for its first token.}
  - interval: 1m
    input_series:
      - {series: 'baton_waiting_sequences{job="bad", component="prefill"}', values: 40x20}
      - {series: 'baton_waiting_sequences{job="good", component="prefill", instance="a"}', values: 40x20}
      - {series: 'baton_waiting_sequences{job="good", component="prefill", instance="b"}', values: 0x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: BatonQueueLong
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, component: prefill}
            exp_annotations: {summary: The prefill pool needs more workers.}
  - interval: 1m
    input_series:
      - {series: 'baton_handoffs_failed_total{job="bad"}', values: 0+6x20}
      - {series: 'baton_handoffs_pulled_total{job="bad"}', values: 0+94x20}
      - {series: 'baton_handoffs_failed_total{job="good"}', values: 0+4x20}
      - {series: 'baton_handoffs_pulled_total{job="good"}', values: 0+96x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: BatonHandoffsFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations:
              summary: More than 5% of hand-offs fail, so decode workers compute those prompts. Their logs say why.
  - interval: 1m
    input_series:
      - {series: 'baton_damaged_pages_total{job="bad", instance="a"}', values: 0 0 1 1}
      - {series: 'baton_damaged_pages_total{job="bad", instance="b"}', values: 0x3}
      - {series: 'baton_storage_pages_damaged_total{job="bad", instance="b"}', values: 0 0 1 1}
      - {series: 'baton_damaged_pages_total{job="good"}', values: 7x3}
    alert_rule_test:
      - eval_time: 3m
        alertname: BatonDamagedPages
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, instance: a}
            exp_annotations: {summary: Worker a has found damaged KV pages. Run `baton verify`.}
          - exp_labels: {severity: warning, job: bad, instance: b}
            exp_annotations: {summary: Worker b has found damaged KV pages. Run `baton verify`.}
  - interval: 1m
    input_series:
      - {series: 'baton_storage_errors_total{job="bad"}', values: 0+1x20}
      - {series: 'baton_storage_errors_total{job="good"}', values: 0 5x19}
    alert_rule_test:
      - eval_time: 15m
        alertname: BatonStorageFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations: {summary: Calls to the L3 store keep failing.}
