# For a cluster that lacks KAI Scheduler's own Queue. It takes the same objects.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.scheduling.run.ai
spec:
  group: scheduling.run.ai
  scope: Cluster
  names: {kind: Queue, plural: queues, singular: queue}
  versions:
    - name: v2
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Parent, type: string, jsonPath: .spec.parentQueue}
        - {name: Priority, type: integer, jsonPath: .spec.priority}
        - {name: GPU quota, type: number, jsonPath: .spec.resources.gpu.quota}
        - {name: GPU limit, type: number, jsonPath: .spec.resources.gpu.limit}
      schema:
        openAPIV3Schema:
          description: A share of the cluster. Only a queue with no children takes jobs.
          type: object
          properties:
            spec:
              type: object
              properties:
                displayName: {type: string}
                parentQueue: {type: string}
                priority: {description: Higher is offered spare capacity first. It is 100 if absent., type: integer}
                preemptMinRuntime: {description: How long its pods are safe from its own more urgent jobs., type: string}
                reclaimMinRuntime: {description: How long its pods are safe from other queues., type: string}
                resources:
                  description: In cards, millicores and megabytes. An omitted number is 0, and -1 has no bound.
                  type: object
                  properties:
                    gpu: &entitlement
                      type: object
                      properties:
                        quota: {description: What is guaranteed., type: number}
                        limit: {description: What is never exceeded., type: number}
                        overQuotaWeight: {description: Its part of what is spare., type: number}
                    cpu: *entitlement
                    memory: *entitlement
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
