# Every replica exports the whole cluster, so figures are taken with max, never summed across replicas.
groups:
- name: gpuledger
  rules:
  - alert: GpuledgerBooksInError
    expr: max by (code) (gpuledger_findings{severity="error"}) > 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "{{ $value }} findings of {{ $labels.code }}"
      description: A GPU is held twice, or is held and does not exist. `gpuledger check` names it and says what to do.
  - alert: GpuledgerGpusFailing
    expr: max by (code) (gpuledger_findings{code=~"unhealthy-device|driver-not-ready|incomplete-pool|dual-allocators"}) > 0
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value }} findings of {{ $labels.code }}"
      description: Some GPUs cannot be handed out safely. `gpuledger check` names them.
  - alert: GpuledgerGpusIdle
    expr: |
      max by (workload_namespace, workload) (sum by (instance, workload_namespace, workload) (gpuledger_idle_gpus)) >= 1
    for: 4h
    labels: {severity: info}
    annotations:
      summary: "{{ $labels.workload_namespace }}/{{ $labels.workload }} holds {{ $value }} idle GPUs"
      description: It has held at least one idle GPU for four hours.
  - alert: GpuledgerPodsWaitBesideFreeGpus
    expr: |
      max(sum by (instance) (gpuledger_pending_gpus)) > 0
        and max(sum by (instance) (gpuledger_gpus{state="free"})) >= max(sum by (instance) (gpuledger_pending_gpus))
    for: 1h
    labels: {severity: info}
    annotations:
      summary: "Pods wait for {{ $value }} GPUs although as many are free"
      description: "`gpuledger why` says what keeps them from the free ones."
  - alert: GpuledgerCountIncomplete
    expr: max(gpuledger_complete) == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Some GPUs cannot be accounted for
      description: A list is refused or stale, or an object is malformed. `gpuledger check` says which.
  - alert: GpuledgerDown
    expr: max by (job) (up{job=~"gpuledger-.+"}) == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "No replica of {{ $labels.job }} answers"
      description: Look at its pods and their logs.
  - alert: GpuledgerControllerNotActing
    expr: |
      max by (controller) (gpuledger_controller_applies) == 1
        unless max by (controller) (gpuledger_controller_leading - gpuledger_controller_stale) == 1
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.controller }} writes nothing"
      description: No replica both holds the Lease and has a current view of the cluster. Their logs say why.
  - alert: GpuledgerControllerFailing
    expr: |
      sum by (controller) (rate(gpuledger_controller_failed_passes_total[10m]))
        / sum by (controller) (rate(gpuledger_controller_pass_seconds_count[10m])) > 0.25
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value | humanizePercentage }} of the passes of {{ $labels.controller }} fail"
      description: Its log has the error, such as a missing permission or another controller at the same job.
