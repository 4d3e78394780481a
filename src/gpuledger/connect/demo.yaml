# A made-up cluster for `--demo`, with one of most things that make GPUs hard to count.
apiVersion: v1
kind: List
items:
- apiVersion: resource.k8s.io/v1
  kind: DeviceClass
  metadata: {name: gpu.nvidia.com}
  spec: {selectors: [{cel: {expression: "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'"}}]}
- apiVersion: resource.k8s.io/v1
  kind: DeviceClass
  metadata: {name: mig.nvidia.com}
  spec: {selectors: [{cel: {expression: "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig'"}}]}

# Eight H100s through DRA: four in one job, one shared by two pods, and one under a claim that was left behind.
- apiVersion: v1
  kind: Node
  metadata:
    name: h100-1
    labels:
      kubernetes.io/hostname: 'h100-1'
  status:
    capacity: {cpu: '96', memory: 1000Gi, pods: '110'}
    allocatable: {cpu: '96', memory: 1000Gi, pods: '110'}
- apiVersion: resource.k8s.io/v1
  kind: ResourceSlice
  metadata: {name: h100-1-gpus}
  spec:
    driver: gpu.nvidia.com
    nodeName: h100-1
    pool: {name: h100-1, generation: 1, resourceSliceCount: 1}
    devices:
    - &h100
      name: gpu-0
      attributes: {type: {string: gpu}, productName: {string: NVIDIA H100 80GB HBM3}}
      capacity: {memory: {value: 81559Mi}}
    - {<<: *h100, name: gpu-1}
    - {<<: *h100, name: gpu-2}
    - {<<: *h100, name: gpu-3}
    - {<<: *h100, name: gpu-4}
    - {<<: *h100, name: gpu-5}
    - {<<: *h100, name: gpu-6}
    - {<<: *h100, name: gpu-7}
- apiVersion: resource.k8s.io/v1
  kind: ResourceClaim
  metadata: {name: finetune, namespace: research}
  spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com, count: 4}}]}}
  status:
    allocation:
      nodeSelector: {nodeSelectorTerms: [{matchFields: [{key: metadata.name, operator: In, values: [h100-1]}]}]}
      devices:
        results:
        - {request: gpu, driver: gpu.nvidia.com, pool: h100-1, device: gpu-0}
        - {request: gpu, driver: gpu.nvidia.com, pool: h100-1, device: gpu-1}
        - {request: gpu, driver: gpu.nvidia.com, pool: h100-1, device: gpu-2}
        - {request: gpu, driver: gpu.nvidia.com, pool: h100-1, device: gpu-3}
- apiVersion: v1
  kind: Pod
  metadata:
    name: finetune-x7k2p
    namespace: research
    creationTimestamp: '2026-01-15T08:30:00Z'
    labels: {team: nlp}
    ownerReferences: [{kind: Job, name: finetune, controller: true}]
  spec:
    nodeName: h100-1
    containers: [{name: main, resources: {claims: [{name: gpu}]}}]
    resourceClaims: [{name: gpu, resourceClaimName: finetune}]
  status: {phase: Running}
- apiVersion: resource.k8s.io/v1
  kind: ResourceClaim
  metadata: {name: chat, namespace: serving}
  spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com, count: 1}}]}}
  status:
    allocation:
      nodeSelector: {nodeSelectorTerms: [{matchFields: [{key: metadata.name, operator: In, values: [h100-1]}]}]}
      devices:
        results:
        - {request: gpu, driver: gpu.nvidia.com, pool: h100-1, device: gpu-4}
- apiVersion: v1
  kind: Pod
  metadata:
    name: chat-7c9d8b6f5-4bq9d
    namespace: serving
    creationTimestamp: '2026-01-15T08:30:00Z'
    labels: {team: assistant, pod-template-hash: 7c9d8b6f5}
    ownerReferences: [{kind: ReplicaSet, name: chat-7c9d8b6f5, controller: true}]
  spec:
    nodeName: h100-1
    containers: [{name: main, resources: {claims: [{name: gpu}]}}]
    resourceClaims: [{name: gpu, resourceClaimName: chat}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: chat-7c9d8b6f5-zl6wm
    namespace: serving
    creationTimestamp: '2026-01-15T08:30:00Z'
    labels: {team: assistant, pod-template-hash: 7c9d8b6f5}
    ownerReferences: [{kind: ReplicaSet, name: chat-7c9d8b6f5, controller: true}]
  spec:
    nodeName: h100-1
    containers: [{name: main, resources: {claims: [{name: gpu}]}}]
    resourceClaims: [{name: gpu, resourceClaimName: chat}]
  status: {phase: Running}
- apiVersion: resource.k8s.io/v1
  kind: ResourceClaim
  metadata: {name: old-notebook, namespace: research}
  spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com, count: 1}}]}}
  status:
    allocation:
      nodeSelector: {nodeSelectorTerms: [{matchFields: [{key: metadata.name, operator: In, values: [h100-1]}]}]}
      devices:
        results:
        - {request: gpu, driver: gpu.nvidia.com, pool: h100-1, device: gpu-5}

# Eight more, one of which has fallen off the bus. A job that needs all eight is waiting.
- apiVersion: v1
  kind: Node
  metadata:
    name: h100-2
    labels:
      kubernetes.io/hostname: 'h100-2'
  status:
    capacity: {cpu: '96', memory: 1000Gi, pods: '110'}
    allocatable: {cpu: '96', memory: 1000Gi, pods: '110'}
- apiVersion: resource.k8s.io/v1
  kind: ResourceSlice
  metadata: {name: h100-2-gpus}
  spec:
    driver: gpu.nvidia.com
    nodeName: h100-2
    pool: {name: h100-2, generation: 1, resourceSliceCount: 1}
    devices:
    - {<<: *h100, name: gpu-0}
    - {<<: *h100, name: gpu-1}
    - {<<: *h100, name: gpu-2}
    - {<<: *h100, name: gpu-3}
    - {<<: *h100, name: gpu-4}
    - {<<: *h100, name: gpu-5}
    - {<<: *h100, name: gpu-6}
    - {<<: *h100, name: gpu-7, taints: [{key: gpu.nvidia.com/xid, value: '79', effect: NoSchedule}]}
- apiVersion: resource.k8s.io/v1
  kind: ResourceClaim
  metadata: {name: pretrain, namespace: research}
  spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com, count: 8}}]}}
- apiVersion: v1
  kind: Pod
  metadata:
    name: pretrain-m4v8c
    namespace: research
    creationTimestamp: '2026-01-15T08:30:00Z'
    labels: {team: vision}
    ownerReferences: [{kind: Job, name: pretrain, controller: true}]
  spec:
    containers: [{name: main, resources: {claims: [{name: gpu}]}}]
    resourceClaims: [{name: gpu, resourceClaimName: pretrain}]
  status: {phase: Pending}

# Four that are offered by both the device plugin and DRA, halfway through a migration.
- apiVersion: v1
  kind: Node
  metadata:
    name: h100-3
    labels:
      kubernetes.io/hostname: 'h100-3'
      nvidia.com/gpu.product: 'NVIDIA-H100-80GB-HBM3'
      nvidia.com/gpu.count: '4'
  status:
    capacity: {cpu: '96', memory: 1000Gi, pods: '110', nvidia.com/gpu: '4'}
    allocatable: {cpu: '96', memory: 1000Gi, pods: '110', nvidia.com/gpu: '4'}
- apiVersion: resource.k8s.io/v1
  kind: ResourceSlice
  metadata: {name: h100-3-gpus}
  spec:
    driver: gpu.nvidia.com
    nodeName: h100-3
    pool: {name: h100-3, generation: 1, resourceSliceCount: 1}
    devices:
    - {<<: *h100, name: gpu-0}
    - {<<: *h100, name: gpu-1}
    - {<<: *h100, name: gpu-2}
    - {<<: *h100, name: gpu-3}
- apiVersion: v1
  kind: Pod
  metadata:
    name: translate-0
    namespace: serving
    creationTimestamp: '2026-01-15T08:30:00Z'
    labels: {team: assistant}
    ownerReferences: [{kind: StatefulSet, name: translate, controller: true}]
  spec:
    nodeName: h100-3
    containers: [{name: main, resources: {limits: {nvidia.com/gpu: '2'}}}]
  status: {phase: Running}

# One A100 split by MIG, with a seventh that no instance covers.
- apiVersion: v1
  kind: Node
  metadata:
    name: a100-mig
    labels:
      kubernetes.io/hostname: 'a100-mig'
  status:
    capacity: {cpu: '96', memory: 1000Gi, pods: '110'}
    allocatable: {cpu: '96', memory: 1000Gi, pods: '110'}
- apiVersion: resource.k8s.io/v1
  kind: ResourceSlice
  metadata: {name: a100-mig-gpus}
  spec:
    driver: gpu.nvidia.com
    nodeName: a100-mig
    pool: {name: a100-mig, generation: 1, resourceSliceCount: 1}
    devices:
    - name: gpu-0-mig-3g40gb-9-4
      attributes:
        type: {string: mig}
        profile: {string: 3g.40gb}
        parentUUID: {string: GPU-00000000-0000-4000-8000-000000000001}
        productName: {string: NVIDIA A100-SXM4-80GB}
    - name: gpu-0-mig-2g20gb-14-0
      attributes:
        type: {string: mig}
        profile: {string: 2g.20gb}
        parentUUID: {string: GPU-00000000-0000-4000-8000-000000000001}
        productName: {string: NVIDIA A100-SXM4-80GB}
    - name: gpu-0-mig-1g10gb-19-2
      attributes:
        type: {string: mig}
        profile: {string: 1g.10gb}
        parentUUID: {string: GPU-00000000-0000-4000-8000-000000000001}
        productName: {string: NVIDIA A100-SXM4-80GB}
- apiVersion: resource.k8s.io/v1
  kind: ResourceClaim
  metadata: {name: embed, namespace: serving}
  spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: mig.nvidia.com, count: 1}}]}}
  status:
    allocation:
      nodeSelector: {nodeSelectorTerms: [{matchFields: [{key: metadata.name, operator: In, values: [a100-mig]}]}]}
      devices:
        results:
        - {request: gpu, driver: gpu.nvidia.com, pool: a100-mig, device: gpu-0-mig-3g40gb-9-4}
- apiVersion: v1
  kind: Pod
  metadata:
    name: embed-0
    namespace: serving
    creationTimestamp: '2026-01-15T08:30:00Z'
    labels: {team: search}
    ownerReferences: [{kind: StatefulSet, name: embed, controller: true}]
  spec:
    nodeName: a100-mig
    containers: [{name: main, resources: {claims: [{name: gpu}]}}]
    resourceClaims: [{name: gpu, resourceClaimName: embed}]
  status: {phase: Running}

# One time-sliced T4, which kubectl shows as four GPUs.
- apiVersion: v1
  kind: Node
  metadata:
    name: t4-shared
    labels:
      kubernetes.io/hostname: 't4-shared'
      nvidia.com/gpu.product: 'Tesla-T4-SHARED'
      nvidia.com/gpu.count: '1'
      nvidia.com/gpu.replicas: '4'
  status:
    capacity: {cpu: '96', memory: 1000Gi, pods: '110', nvidia.com/gpu: '4'}
    allocatable: {cpu: '96', memory: 1000Gi, pods: '110', nvidia.com/gpu: '4'}
- apiVersion: v1
  kind: Pod
  metadata:
    name: lab-0
    namespace: notebooks
    creationTimestamp: '2026-01-15T08:30:00Z'
    labels: {team: analytics}
    ownerReferences: [{kind: StatefulSet, name: lab, controller: true}]
  spec:
    nodeName: t4-shared
    containers: [{name: main, resources: {limits: {nvidia.com/gpu: '1'}}}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: lab-1
    namespace: notebooks
    creationTimestamp: '2026-01-15T08:30:00Z'
    labels: {team: analytics}
    ownerReferences: [{kind: StatefulSet, name: lab, controller: true}]
  spec:
    nodeName: t4-shared
    containers: [{name: main, resources: {limits: {nvidia.com/gpu: '1'}}}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: lab-2
    namespace: notebooks
    creationTimestamp: '2026-01-15T08:30:00Z'
    labels: {team: analytics}
    ownerReferences: [{kind: StatefulSet, name: lab, controller: true}]
  spec:
    nodeName: t4-shared
    containers: [{name: main, resources: {limits: {nvidia.com/gpu: '1'}}}]
  status: {phase: Running}

# Eight MI300X, each in two partitions. The finished pod holds nothing.
- apiVersion: v1
  kind: Node
  metadata:
    name: mi300x-1
    labels:
      kubernetes.io/hostname: 'mi300x-1'
      amd.com/gpu.product-name: 'AMD_Instinct_MI300X_OAM'
      amd.com/gpu.compute-memory-partition: 'dpx_nps1'
  status:
    capacity: {cpu: '96', memory: 1000Gi, pods: '110', amd.com/gpu: '16'}
    allocatable: {cpu: '96', memory: 1000Gi, pods: '110', amd.com/gpu: '16'}
- apiVersion: v1
  kind: Pod
  metadata:
    name: rerank-0
    namespace: serving
    creationTimestamp: '2026-01-15T08:30:00Z'
    labels: {team: search}
    ownerReferences: [{kind: StatefulSet, name: rerank, controller: true}]
  spec:
    nodeName: mi300x-1
    containers: [{name: main, resources: {limits: {amd.com/gpu: '5'}}}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata:
    name: evaluate-9hd2s
    namespace: research
    creationTimestamp: '2026-01-15T08:30:00Z'
    labels: {team: nlp}
    ownerReferences: [{kind: Job, name: evaluate, controller: true}]
  spec:
    nodeName: mi300x-1
    containers: [{name: main, resources: {limits: {amd.com/gpu: '4'}}}]
  status: {phase: Succeeded}

# Two Intel cards, shared ten ways each, on a cordoned node.
- apiVersion: v1
  kind: Node
  metadata:
    name: flex-1
    labels:
      kubernetes.io/hostname: 'flex-1'
      gpu.intel.com/product: 'Flex_170'
      gpu.intel.com/device.count: '2'
  spec: {unschedulable: true}
  status:
    capacity: {cpu: '96', memory: 1000Gi, pods: '110', gpu.intel.com/i915: '20'}
    allocatable: {cpu: '96', memory: 1000Gi, pods: '110', gpu.intel.com/i915: '20'}
- apiVersion: v1
  kind: Pod
  metadata:
    name: transcode-0
    namespace: media
    creationTimestamp: '2026-01-15T08:30:00Z'
    labels: {team: video}
    ownerReferences: [{kind: StatefulSet, name: transcode, controller: true}]
  spec:
    nodeName: flex-1
    containers: [{name: main, resources: {limits: {gpu.intel.com/i915: '5'}}}]
  status: {phase: Running}
