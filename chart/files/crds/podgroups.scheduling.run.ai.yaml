# For a cluster that lacks KAI Scheduler's own PodGroup. It takes the same objects.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.run.ai
spec:
  group: scheduling.run.ai
  scope: Namespaced
  names: {kind: PodGroup, plural: podgroups, singular: podgroup, shortNames: [pg]}
  versions:
    - name: v2alpha2
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Queue, type: string, jsonPath: .spec.queue}
        - {name: Minimum, type: integer, jsonPath: .spec.minMember}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: The pods that name it in the annotation pod-group-name, which start together.
          type: object
          properties:
            spec:
              type: object
              properties:
                queue: {type: string}
                minMember: &pods {description: How many pods must start together., type: integer, minimum: 0}
                minSubGroup: &groups {description: How many of its subgroups must., type: integer, minimum: 0}
                priorityClassName: {type: string}
                preemptibility: {type: string, enum: [preemptible, non-preemptible]}
                preemptionDelay: {description: How long it waits before it evicts others., type: string}
                stalenessGracePeriod: {description: How long it may stay below its minimum., type: string}
                markUnschedulable: {description: Whether its waiting pods get a condition., type: boolean}
                schedulingBackoff: {description: Not read., type: integer}
                topologyConstraint: &topology
                  type: object
                  properties:
                    topology: {type: string}
                    requiredTopologyLevel: {description: A node label whose value all pods share., type: string}
                    preferredTopologyLevel: {description: One that they share if they can., type: string}
                subGroups:
                  type: array
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string, minLength: 1}
                      parent: {type: string}
                      minMember: *pods
                      minSubGroup: *groups
                      topologyConstraint: *topology
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
