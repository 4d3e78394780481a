# Two model-server groups of a leader and a worker, with two H100s a pod.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: two-h100, namespace: serving}
spec:
  spec:
    devices:
      requests:
      - name: gpus
        exactly:
          deviceClassName: gpu.nvidia.com
          count: 2
          selectors:
          - cel: {expression: "device.attributes['gpu.nvidia.com'].productName.contains('H100')"}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: llama, namespace: serving}
spec:
  replicas: 2
  leaderWorkerTemplate:
    size: 2
    workerTemplate:
      spec:
        resourceClaims:
        - {name: gpus, resourceClaimTemplateName: two-h100}
        containers:
        - name: server
          image: example.invalid/server
          resources:
            requests: {cpu: "16", memory: 128Gi}
            claims: [{name: gpus}]
