# For a cluster that lacks llm-d's own InferenceModelRewrite. It takes the same objects.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencemodelrewrites.llm-d.ai
spec:
  group: llm-d.ai
  scope: Namespaced
  names: {kind: InferenceModelRewrite, plural: inferencemodelrewrites, singular: inferencemodelrewrite}
  versions:
    - name: v1alpha2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          description: Sends a pool's requests for one model to another, or splits them among several.
          type: object
          properties:
            spec:
              type: object
              required: [poolRef, rules]
              properties:
                poolRef:
                  type: object
                  required: [name]
                  properties:
                    group: {type: string, default: inference.networking.k8s.io}
                    kind: {type: string, default: InferencePool}
                    name: {type: string}
                rules:
                  type: array
                  items:
                    type: object
                    properties:
                      matches:
                        description: With none, the rule is for every model that no other rule names.
                        type: array
                        items:
                          type: object
                          required: [model]
                          properties:
                            model:
                              type: object
                              required: [value]
                              properties:
                                type: {type: string, enum: [Exact], default: Exact}
                                value: {type: string, minLength: 1}
                      targets:
                        type: array
                        minItems: 1
                        items:
                          type: object
                          required: [modelRewrite]
                          properties:
                            modelRewrite: {type: string}
                            weight: {description: Give it for all targets or for none., type: integer, minimum: 1, maximum: 1000000}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
