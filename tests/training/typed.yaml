# Scalars whose JSON type is easy to get wrong.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: typed
spec:
  mlPolicy: {numNodes: 2, torch: {}}
  template:
    spec:
      failurePolicy: {maxRestarts: 3}
      network: {enableDNSHostnames: true}
      replicatedJobs:
      - name: node
        template:
          metadata:
            labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer, port: "80", optional: "true"}
          spec:
            backoffLimit: 0
            podFailurePolicy:
              rules:
              - {action: FailJob, onExitCodes: {operator: In, values: [1, 42]}}
            template:
              spec:
                restartPolicy: Never
                hostIPC: yes
                nodeSelector: {priority: "1"}
                securityContext: {runAsUser: 1000, supplementalGroups: [44, 109]}
                tolerations:
                - {key: spot, value: "true", effect: NoExecute, tolerationSeconds: 60}
                affinity:
                  nodeAffinity:
                    preferredDuringSchedulingIgnoredDuringExecution:
                    - weight: 10
                      preference:
                        matchExpressions: [{key: generation, operator: Gt, values: ["8"]}]
                volumes:
                - {name: keys, secret: {secretName: keys, defaultMode: 0440, optional: false}}
                - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
                containers:
                - name: node
                  image: example.com/node
                  args: [--epochs, "3", --rate, "1e-4", "null", ""]
                  env:
                  - {name: ONE, value: "1"}
                  - {name: "NO", value: "no"}
                  ports: [{name: metrics, containerPort: 8080}]
                  readinessProbe: {httpGet: {port: 8080}, periodSeconds: 5}
                  livenessProbe: {tcpSocket: {port: metrics}}
                  resources:
                    limits: {cpu: 0.5, nvidia.com/gpu: 2}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: typed, namespace: ml}
spec:
  runtimeRef: {name: typed}
  trainer:
    numProcPerNode: 2
    env: [{name: SEED, value: "007"}]
    resourcesPerNode:
      limits: {memory: 1000000000}
