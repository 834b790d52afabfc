# Every target of one cluster has the same `job`, and a `component` of router, prefill or decode.
groups:
  - name: baton
    rules:
      - alert: BatonNoDecodeWorker
        expr: sum by (job, instance) (baton_router_worker_healthy{role="decode"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Router {{ $labels.instance }} has no healthy decode worker. `baton status` says why."
      - alert: BatonWorkerDown
        expr: >-
          baton_router_worker_healthy < (baton_router_discovered_workers or 1 + 0 * baton_router_worker_healthy)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Router {{ $labels.instance }} cannot use a worker at {{ $labels.worker }}. `baton status` says why."
      - alert: BatonRequestsFailing
        expr: >-
          sum by (job) (rate(baton_requests_total{component="router", outcome="failed"}[5m]))
          / sum by (job) (rate(baton_requests_total{component="router"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 5% of requests fail or are refused.
      - alert: BatonSlowFirstToken
        expr: >-
          histogram_quantile(0.9,
          sum by (job, le) (rate(baton_time_to_first_token_seconds_bucket{component="router"}[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in ten waits more than 5 s for its first token.
      - alert: BatonQueueLong
        expr: avg by (job, component) (baton_waiting_sequences) > 32
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.component }} pool needs more workers."
      - alert: BatonHandoffsFailing
        expr: >-
          sum by (job) (rate(baton_handoffs_failed_total[5m]))
          / sum by (job) (rate(baton_handoffs_failed_total[5m]) + rate(baton_handoffs_pulled_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 5% of hand-offs fail, so decode workers compute those prompts. Their logs say why.
      - alert: BatonDamagedPages
        expr: increase(baton_damaged_pages_total[15m]) > 0 or increase(baton_storage_pages_damaged_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.instance }} has found damaged KV pages. Run `baton verify`."
      - alert: BatonStorageFailing
        expr: sum by (job) (rate(baton_storage_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls to the L3 store keep failing.
