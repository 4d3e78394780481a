# For a cluster that lacks KAI Scheduler's own SchedulingShard. It takes the same objects.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: schedulingshards.kai.scheduler
spec:
  group: kai.scheduler
  scope: Cluster
  names: {kind: SchedulingShard, plural: schedulingshards, singular: schedulingshard}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Node pool, type: string, jsonPath: .spec.partitionLabelValue}
      schema:
        openAPIV3Schema:
          description: The scheduler's settings for one node pool.
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                partitionLabelValue: {description: The pool. It is the default one if absent., type: string}
                kValue: {description: How much past usage counts. It is 1 if absent., type: number}
                usageDBConfig:
                  description: With it past usage counts towards fair shares.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    usageParams:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        windowType: {description: Sliding or tumbling., type: string}
                        windowSize: {description: It is 168h if absent., type: string}
                        halfLifePeriod: {description: Without it nothing decays., type: string}
                        tumblingWindowStartTime: {type: string, format: date-time}
                minRuntime:
                  description: For queues that state none.
                  type: object
                  properties:
                    preemptMinRuntime: {type: string}
                    reclaimMinRuntime: {type: string}
                placementStrategy:
                  type: object
                  properties:
                    gpu: &strategy {type: string, enum: [binpack, spread]}
                    cpu: *strategy
