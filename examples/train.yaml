# A runtime, a claim template and three jobs. Try `gpuledger train --demo -f examples/train.yaml`.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: torch
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy: {numNodes: 1, torch: {}}
  template:
    spec:
      replicatedJobs:
      - name: node
        template:
          metadata:
            labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
          spec:
            template:
              spec:
                tolerations: [{key: nvidia.com/gpu, operator: Exists}]
                containers:
                - {name: node, image: example.com/pytorch, command: [torchrun, train.py]}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: four-gpus, namespace: research}
spec:
  spec:
    devices:
      requests:
      - name: cards
        exactly: {deviceClassName: gpu.nvidia.com, count: 4}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: finetune, namespace: research}
spec:
  runtimeRef: {name: torch}
  trainer:
    numNodes: 2
    resourceClaimsPerNode:
    - {name: gpu, resourceClaimTemplateName: four-gpus}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: oversized, namespace: research}
spec:
  runtimeRef: {name: torch}
  trainer:
    resourcesPerNode:
      limits: {nvidia.com/gpu: 16}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: sweep, namespace: research}
spec:
  runtimeRef: {name: torch}
  trainer:
    resourcesPerNode:
      claims: [{name: gpu}]
