# A Grafana dashboard; the chart turns it into JSON. Every replica exports the whole cluster, so figures are summed
# within an instance and then taken with max.
uid: gpuledger
title: gpuledger
schemaVersion: 39
time: {from: now-6h, to: now}
refresh: 1m
templating:
  list:
  - {name: datasource, label: Prometheus, type: datasource, query: prometheus}
panels:
- {id: 1, type: row, title: Fleet, gridPos: {x: 0, "y": 0, w: 24, h: 1}}
- id: 2
  type: stat
  title: GPUs
  gridPos: {x: 0, "y": 1, w: 6, h: 4}
  datasource: &source {type: prometheus, uid: "${datasource}"}
  options: {colorMode: none}
  targets:
  - refId: A
    expr: max(sum by (instance) (gpuledger_gpus))
    instant: true
- id: 3
  type: stat
  title: Allocated
  gridPos: {x: 6, "y": 1, w: 6, h: 4}
  datasource: *source
  options: {colorMode: none}
  targets:
  - refId: A
    expr: max(sum by (instance) (gpuledger_gpus{state="allocated"}))
    instant: true
- id: 4
  type: stat
  title: Free
  gridPos: {x: 12, "y": 1, w: 6, h: 4}
  datasource: *source
  options: {colorMode: none}
  targets:
  - refId: A
    expr: max(sum by (instance) (gpuledger_gpus{state="free"}))
    instant: true
- id: 5
  type: stat
  title: Errors in the books
  gridPos: {x: 18, "y": 1, w: 6, h: 4}
  datasource: *source
  options: {colorMode: none}
  targets:
  - refId: A
    expr: max(sum by (instance) (gpuledger_findings{severity="error"}))
    instant: true
- id: 6
  type: timeseries
  title: GPUs by state
  gridPos: {x: 0, "y": 5, w: 12, h: 8}
  datasource: *source
  targets:
  - refId: A
    expr: max by (state) (sum by (instance, state) (gpuledger_gpus))
    legendFormat: "{{state}}"
- id: 7
  type: timeseries
  title: Free GPUs by model
  gridPos: {x: 12, "y": 5, w: 12, h: 8}
  datasource: *source
  targets:
  - refId: A
    expr: max by (model) (sum by (instance, model) (gpuledger_gpus{state="free"}))
    legendFormat: "{{model}}"
- id: 8
  type: timeseries
  title: Held GPUs by namespace
  gridPos: {x: 0, "y": 13, w: 8, h: 8}
  datasource: *source
  targets:
  - refId: A
    expr: topk(15, max by (workload_namespace) (sum by (instance, workload_namespace) (gpuledger_allocated_gpus)))
    legendFormat: "{{workload_namespace}}"
- id: 9
  type: timeseries
  title: Idle GPUs by namespace
  gridPos: {x: 8, "y": 13, w: 8, h: 8}
  datasource: *source
  targets:
  - refId: A
    expr: topk(15, max by (workload_namespace) (sum by (instance, workload_namespace) (gpuledger_idle_gpus)))
    legendFormat: "{{workload_namespace}}"
- id: 10
  type: timeseries
  title: GPUs that waiting pods ask for
  gridPos: {x: 16, "y": 13, w: 8, h: 8}
  datasource: *source
  targets:
  - refId: A
    expr: topk(15, max by (workload_namespace) (sum by (instance, workload_namespace) (gpuledger_pending_gpus)))
    legendFormat: "{{workload_namespace}}"
- {id: 11, type: row, title: Controllers, gridPos: {x: 0, "y": 21, w: 24, h: 1}}
- id: 12
  type: timeseries
  title: Queues, in GPUs
  gridPos: {x: 0, "y": 22, w: 8, h: 8}
  datasource: *source
  targets:
  - refId: A
    expr: max by (queue) (gpuledger_scheduler_queue_allocated_gpus)
    legendFormat: "{{queue}} holds"
  - refId: B
    expr: max by (queue) (gpuledger_scheduler_queue_fair_share_gpus)
    legendFormat: "{{queue}} fair share"
- id: 13
  type: timeseries
  title: Bindings and evictions a minute
  gridPos: {x: 8, "y": 22, w: 8, h: 8}
  datasource: *source
  targets:
  - refId: A
    expr: 60 * sum(rate(gpuledger_scheduler_bindings_total[$__rate_interval]))
    legendFormat: "bindings"
  - refId: B
    expr: 60 * sum(rate(gpuledger_scheduler_evictions_total[$__rate_interval]))
    legendFormat: "evictions"
- id: 14
  type: timeseries
  title: TrainJobs
  gridPos: {x: 16, "y": 22, w: 8, h: 8}
  datasource: *source
  targets:
  - refId: A
    expr: max by (state) (gpuledger_train_jobs)
    legendFormat: "{{state}}"
- id: 15
  type: timeseries
  title: Nodes in each group
  gridPos: {x: 0, "y": 30, w: 8, h: 8}
  datasource: *source
  targets:
  - refId: A
    expr: max by (group, size) (gpuledger_scale_nodes_group_size{size=~"current|target"})
    legendFormat: "{{group}} {{size}}"
- id: 16
  type: timeseries
  title: Replicas
  gridPos: {x: 8, "y": 30, w: 8, h: 8}
  datasource: *source
  targets:
  - refId: A
    expr: max by (variant_namespace, variant) (gpuledger_replicas_current)
    legendFormat: "{{variant_namespace}}/{{variant}} current"
  - refId: B
    expr: max by (variant_namespace, variant) (gpuledger_replicas_target)
    legendFormat: "{{variant_namespace}}/{{variant}} target"
- id: 17
  type: timeseries
  title: Seconds a pass
  gridPos: {x: 16, "y": 30, w: 8, h: 8}
  datasource: *source
  targets:
  - refId: A
    expr: sum by (controller) (rate(gpuledger_controller_pass_seconds_sum[$__rate_interval])) / sum by (controller) (rate(gpuledger_controller_pass_seconds_count[$__rate_interval]))
    legendFormat: "{{controller}}"
- id: 18
  type: timeseries
  title: Requests a second at the router
  gridPos: {x: 0, "y": 38, w: 12, h: 8}
  datasource: *source
  targets:
  - refId: A
    expr: sum by (outcome) (rate(gpuledger_router_requests_total[$__rate_interval])) > 0
    legendFormat: "{{outcome}}"
- id: 19
  type: timeseries
  title: Its endpoints
  gridPos: {x: 12, "y": 38, w: 12, h: 8}
  datasource: *source
  targets:
  - refId: A
    expr: max by (state) (sum by (instance, state) (gpuledger_router_endpoints))
    legendFormat: "{{state}}"
