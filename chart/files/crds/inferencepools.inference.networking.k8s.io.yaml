# For a cluster that lacks the Gateway API's own InferencePool. It takes the same objects.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencepools.inference.networking.k8s.io
  annotations:
    # The API server wants this of every CRD in a k8s.io group.
    api-approved.kubernetes.io: unapproved, a compatible definition from gpuledger
spec:
  group: inference.networking.k8s.io
  scope: Namespaced
  names: {kind: InferencePool, plural: inferencepools, singular: inferencepool, shortNames: [infpool]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          description: Model servers that share one endpoint picker.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [selector, targetPorts]
              properties:
                selector:
                  description: The labels of its pods, in the pool's own namespace.
                  type: object
                  required: [matchLabels]
                  properties:
                    matchLabels:
                      {type: object, minProperties: 1, maxProperties: 64, additionalProperties: {type: string}}
                targetPorts:
                  description: A pod is one endpoint for each of these.
                  type: array
                  minItems: 1
                  maxItems: 8
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [number]
                  items:
                    type: object
                    required: [number]
                    properties:
                      number: {type: integer, minimum: 1, maximum: 65535}
                appProtocol: {type: string, enum: [http, kubernetes.io/h2c], default: http}
                endpointPickerRef:
                  description: Where the gateway finds the picker.
                  type: object
                  required: [name]
                  properties:
                    group: {type: string, default: ""}
                    kind: {type: string, default: Service}
                    name: {type: string}
                    port:
                      type: object
                      required: [number]
                      properties:
                        number: {type: integer, minimum: 1, maximum: 65535}
                    failureMode: {type: string, enum: [FailClose, FailOpen], default: FailClose}
            status:
              description: The gateway's controller writes it.
              type: object
              x-kubernetes-preserve-unknown-fields: true
