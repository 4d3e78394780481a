# Requests wait in the router while every server has 32, or while the model starts. Room is kept for high priorities.
apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins:
  - type: prefix-cache-affinity-filter
  - type: token-load-scorer
  - type: concurrency-detector
    parameters: {maxConcurrency: 32}
  - type: priority-holdback-policy
    parameters: {minCeiling: 0.75}
schedulingProfiles:
  - name: default
    plugins: [{pluginRef: prefix-cache-affinity-filter}, {pluginRef: token-load-scorer}]
flowControl:
  saturationDetector: {pluginRef: concurrency-detector}
  usageLimitPolicyPluginRef: priority-holdback-policy
  maxBytes: 256Mi
  defaultRequestTTL: 30s
  noEndpointRequestTTL: 10m
  defaultNegativePriorityBand: {maxRequests: 100}
