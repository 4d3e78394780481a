# For a cluster that lacks Cluster Autoscaler's own ProvisioningRequest. It takes the same objects.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: provisioningrequests.autoscaling.x-k8s.io
spec:
  group: autoscaling.x-k8s.io
  scope: Namespaced
  names: {kind: ProvisioningRequest, plural: provisioningrequests, singular: provisioningrequest, shortNames: [provreq]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Provisioned, type: string, jsonPath: '.status.conditions[?(@.type=="Provisioned")].status'}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Provisioned")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Asks for room for pods that do not exist yet, for all of them or none.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [provisioningClassName, podSets]
              x-kubernetes-validations: [{rule: self == oldSelf, message: a request cannot be changed}]
              properties:
                provisioningClassName: {description: Whether nodes may be bought for it., type: string, maxLength: 253}
                parameters: {type: object, maxProperties: 100, additionalProperties: {type: string, maxLength: 255}}
                podSets:
                  type: array
                  minItems: 1
                  maxItems: 32
                  items:
                    type: object
                    required: [podTemplateRef, count]
                    properties:
                      count: {type: integer, format: int32, minimum: 1}
                      podTemplateRef:
                        description: A PodTemplate in the same namespace.
                        type: object
                        properties: {name: {type: string, maxLength: 253}}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
