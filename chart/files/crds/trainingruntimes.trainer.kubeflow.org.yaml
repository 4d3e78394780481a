# Compatible with Kubeflow Trainer's TrainingRuntime. The inside of the spec is checked by `train`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainingruntimes.trainer.kubeflow.org
spec:
  group: trainer.kubeflow.org
  scope: Namespaced
  names: {kind: TrainingRuntime, listKind: TrainingRuntimeList, plural: trainingruntimes, singular: trainingruntime}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        description: What the TrainJobs that name it start from.
        type: object
        required: [spec]
        properties:
          spec:
            type: object
            required: [template]
            properties:
              mlPolicy:
                description: The number of nodes, and at most one of torch, mpi, jax, xgboost and flux.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  numNodes: {type: integer, format: int32, minimum: 0}
                  mpi:
                    type: object
                    properties:
                      numProcPerNode: {type: integer, format: int32, minimum: 1, default: 1}
                      mpiImplementation: {type: string, enum: [OpenMPI, ""], default: OpenMPI}
                      sshAuthMountPath: {type: string, default: /root/.ssh}
                      runLauncherAsNode: {type: boolean, default: false}
              podGroupPolicy:
                description: Either coscheduling or volcano, for which a PodGroup is then made.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              template:
                description: The metadata and the spec of a JobSet.
                type: object
                x-kubernetes-preserve-unknown-fields: true
