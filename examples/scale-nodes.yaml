# Two node groups and three Pending pods. The AMD group has two nodes and uses a device plugin.
# The NVIDIA group has none, and uses DRA.
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata:
  name: h100
  namespace: fleet
  annotations:
    cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size: "0"
    cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size: "8"
    capacity.cluster-autoscaler.kubernetes.io/cpu: "96"
    capacity.cluster-autoscaler.kubernetes.io/memory: 1024Gi
    capacity.cluster-autoscaler.kubernetes.io/dra-driver: gpu.nvidia.com
    capacity.cluster-autoscaler.kubernetes.io/gpu-count: "4"
    gpuledger/devices: |
      {"version": 1, "devices": [{"attributes": {"productName": "NVIDIA H100 80GB HBM3"}, "capacity": {"memory": "80Gi"}}]}
spec: {clusterName: prod, replicas: 0}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineSet
metadata:
  name: mi300x
  namespace: fleet
  annotations: {cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size: "4"}
spec: {clusterName: prod, replicas: 2}
---
apiVersion: v1
kind: List
items:
- apiVersion: cluster.x-k8s.io/v1beta2
  kind: Machine
  metadata: {name: mi300x-a, namespace: fleet, ownerReferences: &group [{kind: MachineSet, name: mi300x}]}
  spec: {clusterName: prod, providerID: "cloud:///a"}
- apiVersion: cluster.x-k8s.io/v1beta2
  kind: Machine
  metadata: {name: mi300x-b, namespace: fleet, ownerReferences: *group}
  spec: {clusterName: prod, providerID: "cloud:///b"}
- apiVersion: v1
  kind: Node
  metadata: {name: mi300x-a}
  spec: {providerID: "cloud:///a"}
  status: &node {capacity: {cpu: "128", memory: 2048Gi, pods: "110", amd.com/gpu: "8"}}
- {apiVersion: v1, kind: Node, metadata: {name: mi300x-b}, spec: {providerID: "cloud:///b"}, status: *node}
- {apiVersion: apps/v1, kind: ReplicaSet, metadata: {name: embed, namespace: ml}}
- apiVersion: v1
  kind: Pod
  metadata: {name: notebook, namespace: ml}
  spec: {nodeName: mi300x-a, containers: [{resources: {limits: {amd.com/gpu: 4}}}]}
- apiVersion: v1
  kind: Pod
  metadata: {name: embed-0, namespace: ml, ownerReferences: [{kind: ReplicaSet, name: embed, controller: true}]}
  spec: {nodeName: mi300x-b, containers: [{resources: {limits: {amd.com/gpu: 1}}}]}
- apiVersion: resource.k8s.io/v1
  kind: DeviceClass
  metadata: {name: gpu.nvidia.com}
  spec: {selectors: [{cel: {expression: "device.driver == 'gpu.nvidia.com'"}}]}
- apiVersion: resource.k8s.io/v1
  kind: ResourceClaimTemplate
  metadata: {name: four-large, namespace: ml}
  spec:
    spec:
      devices:
        requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 4
            selectors: [{cel: {expression: "device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('60Gi'))"}}]
- apiVersion: v1
  kind: Pod
  metadata: {name: llama-0, namespace: ml}
  spec: &llama {resourceClaims: [{name: gpus, resourceClaimTemplateName: four-large}]}
  status: &refused {phase: Pending, conditions: [{type: PodScheduled, status: "False", reason: Unschedulable}]}
- {apiVersion: v1, kind: Pod, metadata: {name: llama-1, namespace: ml}, spec: *llama, status: *refused}
- apiVersion: v1
  kind: Pod
  metadata: {name: huge, namespace: ml}
  spec: {containers: [{resources: {limits: {amd.com/gpu: 16}}}]}
  status: *refused
