# Two queues share eight GPUs. `research` has borrowed four, and a gang of `serving` now asks for its share.
apiVersion: v1
kind: List
items:
- apiVersion: scheduling.run.ai/v2
  kind: Queue
  metadata: {name: research}
  spec:
    resources: &four
      gpu: {quota: 4, limit: -1, overQuotaWeight: 1}
      cpu: {quota: -1, limit: -1, overQuotaWeight: 1}
      memory: {quota: -1, limit: -1, overQuotaWeight: 1}
- {apiVersion: scheduling.run.ai/v2, kind: Queue, metadata: {name: serving}, spec: {resources: *four}}
- apiVersion: v1
  kind: Node
  metadata: {name: mi300x-a}
  status: {capacity: {cpu: "128", memory: 2048Gi, pods: "110", amd.com/gpu: "8"}}
- apiVersion: v1
  kind: Pod
  metadata: {name: sweep-0, namespace: ml, labels: &research {kai.scheduler/queue: research}}
  spec: &sweep {schedulerName: gpuledger, nodeName: mi300x-a, containers: [{resources: {limits: {amd.com/gpu: 4}}}]}
- {apiVersion: v1, kind: Pod, metadata: {name: sweep-1, namespace: ml, labels: *research}, spec: *sweep}
- apiVersion: v1
  kind: Pod
  metadata: {name: plots, namespace: ml, labels: *research}
  spec: {schedulerName: gpuledger, containers: [{resources: {requests: {cpu: 2}}}]}
- apiVersion: scheduling.run.ai/v2alpha2
  kind: PodGroup
  metadata: {name: llama, namespace: ml}
  spec: {minMember: 2, queue: serving}
- apiVersion: v1
  kind: Pod
  metadata: {name: llama-0, namespace: ml, annotations: &gang {pod-group-name: llama}}
  spec: &llama {schedulerName: gpuledger, containers: [{resources: {limits: {amd.com/gpu: 2}}}]}
- {apiVersion: v1, kind: Pod, metadata: {name: llama-1, namespace: ml, annotations: *gang}, spec: *llama}
