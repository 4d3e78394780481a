# For `promtool test rules`. Each alert fires when it should, and two replicas do not double a figure.
rule_files: [../chart/files/alerts.yaml]
evaluation_interval: 1m
tests:
- interval: 1m
  input_series:
  - {series: 'gpuledger_findings{instance="a", code="double-allocated", severity="error"}', values: 2x300}
  - {series: 'gpuledger_findings{instance="b", code="double-allocated", severity="error"}', values: 2x300}
  - {series: 'gpuledger_findings{instance="a", code="overcommitted", severity="error"}', values: 0x300}
  - {series: 'gpuledger_findings{instance="a", code="driver-not-ready", severity="warning"}', values: 1x300}
  - {series: 'gpuledger_idle_gpus{instance="a", workload_namespace="ml", workload="idle", model="A"}', values: 0.5x300}
  - {series: 'gpuledger_idle_gpus{instance="a", workload_namespace="ml", workload="idle", model="B"}', values: 0.5x300}
  - {series: 'gpuledger_idle_gpus{instance="a", workload_namespace="ml", workload="half", model="A"}', values: 0.5x300}
  - {series: 'gpuledger_idle_gpus{instance="b", workload_namespace="ml", workload="half", model="A"}', values: 0.5x300}
  - {series: 'gpuledger_pending_gpus{instance="a", workload="w"}', values: 8x100 16x199}
  - {series: 'gpuledger_gpus{instance="a", state="free"}', values: 11x300}
  - {series: 'gpuledger_gpus{instance="b", state="free"}', values: 11x300}
  - {series: 'gpuledger_complete{instance="a"}', values: 0x300}
  - {series: 'gpuledger_complete{instance="b"}', values: 1x100 0x199}
  - {series: 'up{instance="a", job="gpuledger-serve"}', values: 0x300}
  - {series: 'up{instance="b", job="gpuledger-serve"}', values: 1x100 0x199}
  - {series: 'gpuledger_controller_applies{controller="train"}', values: 0x300}
  - {series: 'gpuledger_controller_applies{controller="schedule"}', values: 1x300}
  - {series: 'gpuledger_controller_leading{controller="schedule"}', values: 1x300}
  - {series: 'gpuledger_controller_stale{controller="schedule"}', values: 0x100 1x199}
  - {series: 'gpuledger_controller_pass_seconds_count{controller="schedule"}', values: 0+6x300}
  - {series: 'gpuledger_controller_failed_passes_total{controller="schedule"}', values: 0x100 0+3x199}
  promql_expr_test:
  - expr: count by (alertname, code, workload, controller) (ALERTS{alertstate="firing"})
    eval_time: 90m
    exp_samples:
    - {labels: '{alertname="GpuledgerBooksInError", code="double-allocated"}', value: 1}
    - {labels: '{alertname="GpuledgerGpusFailing", code="driver-not-ready"}', value: 1}
    - {labels: '{alertname="GpuledgerPodsWaitBesideFreeGpus"}', value: 1}
  - expr: count by (alertname, code, workload, controller) (ALERTS{alertstate="firing"})
    eval_time: 290m
    exp_samples:
    - {labels: '{alertname="GpuledgerBooksInError", code="double-allocated"}', value: 1}
    - {labels: '{alertname="GpuledgerGpusFailing", code="driver-not-ready"}', value: 1}
    - {labels: '{alertname="GpuledgerGpusIdle", workload="idle"}', value: 1}
    - {labels: '{alertname="GpuledgerCountIncomplete"}', value: 1}
    - {labels: '{alertname="GpuledgerDown"}', value: 1}
    - {labels: '{alertname="GpuledgerControllerNotActing", controller="schedule"}', value: 1}
    - {labels: '{alertname="GpuledgerControllerFailing", controller="schedule"}', value: 1}
