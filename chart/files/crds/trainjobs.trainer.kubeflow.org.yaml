# Compatible with Kubeflow Trainer's TrainJob, and with the DRA fields. The inside of a patch is checked by `train`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainjobs.trainer.kubeflow.org
spec:
  group: trainer.kubeflow.org
  scope: Namespaced
  names: {kind: TrainJob, listKind: TrainJobList, plural: trainjobs, singular: trainjob}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: Runtime, type: string, jsonPath: .spec.runtimeRef.name}
    - {name: State, type: string, jsonPath: '.status.conditions[?(@.status=="True")].type'}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    - {name: Waiting, type: string, priority: 1, jsonPath: .status.waiting}
    schema:
      openAPIV3Schema:
        description: One training run, made from a runtime.
        type: object
        required: [spec]
        properties:
          metadata:
            type: object
            properties:
              name: {type: string, maxLength: 63, pattern: '^[a-z]([-a-z0-9]*[a-z0-9])?$'}
          spec:
            type: object
            required: [runtimeRef]
            x-kubernetes-validations:
            - {rule: has(self.trainer) == has(oldSelf.trainer), fieldPath: .trainer, message: it cannot be changed}
            - rule: has(self.initializer) == has(oldSelf.initializer)
              fieldPath: .initializer
              message: it cannot be changed
            - rule: has(self.activeDeadlineSeconds) == has(oldSelf.activeDeadlineSeconds)
              fieldPath: .activeDeadlineSeconds
              message: it cannot be changed
            properties:
              runtimeRef:
                description: The runtime whose JobSet template this job starts from.
                type: object
                required: [name]
                x-kubernetes-validations: &fixed
                - {rule: self == oldSelf, message: it cannot be changed}
                properties:
                  name: &name {type: string, minLength: 1, maxLength: 253}
                  kind: {type: string, maxLength: 253, default: ClusterTrainingRuntime}
                  apiGroup: {type: string, maxLength: 253, default: trainer.kubeflow.org}
              trainer:
                description: What replaces or is added to the runtime's settings for its nodes.
                type: object
                x-kubernetes-validations: *fixed
                properties:
                  image: {type: string, maxLength: 500}
                  command: &words {type: array, maxItems: 128, items: {type: string}}
                  args: *words
                  env: &env
                    type: array
                    maxItems: 128
                    x-kubernetes-list-type: map
                    x-kubernetes-list-map-keys: [name]
                    items:
                      type: object
                      required: [name]
                      properties:
                        name: {type: string}
                        value: {type: string}
                        valueFrom: &open {type: object, x-kubernetes-preserve-unknown-fields: true}
                  numNodes: &count {type: integer, format: int32, minimum: 0}
                  numProcPerNode: {type: integer, format: int32, minimum: 1}
                  resourcesPerNode:
                    description: Laid over the requests and limits of the container `node`, key by key.
                    type: object
                    x-kubernetes-validations:
                    - rule: '!has(self.claims) || size(self.claims) == 0'
                      fieldPath: .claims
                      message: it must be empty; use spec.trainer.resourceClaimsPerNode
                    properties:
                      requests: &quantities
                        type: object
                        additionalProperties: {x-kubernetes-int-or-string: true}
                      limits: *quantities
                      claims:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                            request: {type: string}
                  resourceClaimsPerNode:
                    description: Each node gets a claim of its own from each of these templates in the job's namespace.
                    type: array
                    maxItems: 32
                    x-kubernetes-list-type: map
                    x-kubernetes-list-map-keys: [name]
                    items:
                      type: object
                      required: [name, resourceClaimTemplateName]
                      properties:
                        name: {type: string, maxLength: 63, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'}
                        resourceClaimTemplateName: *name
              initializer:
                description: Settings for the runtime's jobs that fetch a data set or a model.
                type: object
                x-kubernetes-validations: *fixed
                properties:
                  dataset: &initializer
                    type: object
                    properties:
                      storageUri: {type: string, maxLength: 2048}
                      env: *env
                      secretRef:
                        type: object
                        properties:
                          name: {type: string}
                  model: *initializer
              runtimePatches:
                description: Merged into the runtime's template in this order, before `trainer` and `initializer`.
                type: array
                maxItems: 16
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [manager]
                items:
                  type: object
                  required: [manager]
                  properties:
                    manager: *name
                    time: &time {type: string, format: date-time}
                    trainingRuntimeSpec: *open
              suspend: {type: boolean, default: false}
              activeDeadlineSeconds:
                description: The job fails this long after it was created or last resumed.
                type: integer
                format: int64
                minimum: 1
                x-kubernetes-validations: *fixed
              managedBy:
                type: string
                default: trainer.kubeflow.org/trainjob-controller
                enum: [trainer.kubeflow.org/trainjob-controller, kueue.x-k8s.io/multikueue]
                x-kubernetes-validations: *fixed
          status:
            type: object
            properties:
              conditions:
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [type]
                items:
                  type: object
                  required: [type, status]
                  properties:
                    type: {type: string}
                    status: {type: string, enum: ["True", "False", Unknown]}
                    reason: {type: string}
                    message: {type: string}
                    lastTransitionTime: *time
                    observedGeneration: {type: integer, format: int64}
              jobsStatus:
                description: For each replicated job, a count of its Jobs, not of their pods.
                type: array
                items:
                  type: object
                  properties: {name: *name, ready: *count, active: *count, succeeded: *count, failed: *count, suspended: *count}
              trainerStatus: *open
              waiting:
                description: Why the job's pods do not run yet.
                type: string
              allocations:
                description: The devices that each pod received.
                type: array
                items:
                  type: object
                  properties:
                    name: {type: string}
                    pod: {type: string}
                    node: {type: string}
                    gpus: {type: string}
                    devices: {type: array, items: {type: string}}
