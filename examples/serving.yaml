# One model in two variants, and its pool. The cheap variant's node is full. Their load is in serving.prom.
apiVersion: v1
kind: List
items:
- apiVersion: v1
  kind: Node
  metadata: {name: l40s, labels: {nvidia.com/gpu.product: NVIDIA-L40S, nvidia.com/gpu.count: "2"}}
  status: {capacity: {cpu: "32", memory: 256Gi, pods: "110", nvidia.com/gpu: "2"}}
- apiVersion: v1
  kind: Node
  metadata: {name: mi300x}
  status: {capacity: {cpu: "128", memory: 2048Gi, pods: "110", amd.com/gpu: "8"}}
- apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: llama-l40s
    namespace: ml
    annotations:
      llm-d.ai/managed: "true"
      llm-d.ai/model-id: llama
      llm-d.ai/variant-cost: "4"
      gpuledger/max-replicas: "8"
  spec:
    replicas: 2
    selector: {matchLabels: &labels {model: llama, app: llama-l40s}}
    template:
      metadata: {labels: *labels}
      spec: {containers: &containers [{name: vllm, resources: {limits: {nvidia.com/gpu: 1}}}]}
- apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: llama-mi300x
    namespace: ml
    annotations:
      llm-d.ai/managed: "true"
      llm-d.ai/model-id: llama
      llm-d.ai/variant-cost: "10"
      gpuledger/max-replicas: "4"
  spec:
    replicas: 0
    selector: {matchLabels: {app: llama-mi300x}}
    template:
      metadata: {labels: {model: llama, app: llama-mi300x}}
      spec: {containers: [{name: vllm, resources: {limits: {amd.com/gpu: 1}}}]}
- apiVersion: apps/v1
  kind: ReplicaSet
  metadata: {name: llama-l40s-1, namespace: ml, ownerReferences: [{kind: Deployment, name: llama-l40s, controller: true}]}
- apiVersion: v1
  kind: Pod
  metadata:
    name: llama-a
    namespace: ml
    labels: *labels
    ownerReferences: &owner [{kind: ReplicaSet, name: llama-l40s-1, controller: true}]
  spec: &bound {nodeName: l40s, containers: *containers}
  status: {phase: Running, podIP: 192.0.2.1, conditions: &ready [{type: Ready, status: "True"}]}
- apiVersion: v1
  kind: Pod
  metadata: {name: llama-b, namespace: ml, labels: *labels, ownerReferences: *owner}
  spec: *bound
  status: {phase: Running, podIP: 192.0.2.2, conditions: *ready}
- apiVersion: inference.networking.k8s.io/v1
  kind: InferencePool
  metadata: {name: llama, namespace: ml}
  spec:
    selector: {matchLabels: {model: llama}}
    targetPorts: [{number: 8000}]
    endpointPickerRef: {name: gpuledger-route, port: {number: 9002}}
