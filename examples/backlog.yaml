# A made-up cluster with 4 GPUs free, 2 on each node. One pod waits for 4 on a node, and Kueue holds back a Job.
apiVersion: v1
kind: List
items:
- &node
  apiVersion: v1
  kind: Node
  metadata: {name: gpu-1, labels: &labels {nvidia.com/gpu.product: NVIDIA-L40S, nvidia.com/gpu.count: "4"}}
  status:
    capacity: &size {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/gpu: "4"}
    allocatable: *size
- {<<: *node, metadata: {name: gpu-2, labels: *labels}}
- apiVersion: v1
  kind: Pod
  metadata:
    name: chat-6d5f7c9b8-x2k4p
    namespace: serving
    labels: {pod-template-hash: 6d5f7c9b8, team: assistant}
    ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: chat-6d5f7c9b8, controller: true}]
  spec:
    nodeName: gpu-1
    containers: &two [{name: main, resources: {limits: {nvidia.com/gpu: "2"}}}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata: {name: notebook, namespace: research, labels: {team: vision}}
  spec: {nodeName: gpu-2, containers: *two}
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata: {name: train, namespace: research, labels: {team: vision}}
  spec:
    containers: [{name: main, resources: {limits: {nvidia.com/gpu: "4"}}}]
  status: {phase: Pending}
- {apiVersion: kueue.x-k8s.io/v1beta2, kind: ResourceFlavor, metadata: {name: l40s}}
- apiVersion: kueue.x-k8s.io/v1beta2
  kind: ClusterQueue
  metadata: {name: batch}
  spec:
    namespaceSelector: {}
    resourceGroups:
    - coveredResources: [nvidia.com/gpu]
      flavors: [{name: l40s, resources: [{name: nvidia.com/gpu, nominalQuota: "2"}]}]
- {apiVersion: kueue.x-k8s.io/v1beta2, kind: LocalQueue, metadata: {name: jobs, namespace: research}, spec: {clusterQueue: batch}}
- apiVersion: batch/v1
  kind: Job
  metadata: {name: sweep, namespace: research, labels: {kueue.x-k8s.io/queue-name: jobs}}
  spec:
    suspend: true
    parallelism: 2
    template: {spec: {containers: *two}}
