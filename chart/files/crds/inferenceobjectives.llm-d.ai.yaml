# For a cluster that lacks llm-d's own InferenceObjective. It takes the same objects.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceobjectives.llm-d.ai
spec:
  group: llm-d.ai
  scope: Namespaced
  names: {kind: InferenceObjective, plural: inferenceobjectives, singular: inferenceobjective}
  versions:
    - name: v1alpha2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          description: The priority of the requests that name it in x-llm-d-inference-objective.
          type: object
          properties:
            spec:
              type: object
              required: [poolRef]
              properties:
                priority: {description: "Below 0, requests are shed while the pool is saturated.", type: integer}
                poolRef:
                  type: object
                  required: [name]
                  properties:
                    group: {type: string, default: inference.networking.k8s.io}
                    kind: {type: string, default: InferencePool}
                    name: {type: string}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
