# The default scorers, and the GPU's own utilisation from each node's exporter.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: dcgm-data-source
    parameters: {useNodeAddress: true, port: 9400, interval: 1s}
  - type: dcgm-extractor
  - type: endpoint-attribute-scorer
    name: gpu-scorer
    parameters:
      attributeKey: GPUUtilization
      producer: dcgm-extractor
      algorithm:
        type: linear_lower_is_better
        normalization: {fixedRange: {min: 0, max: 1}}
  - type: queue-scorer
  - type: kv-cache-utilization-scorer
  - type: prefix-cache-scorer
dataLayer:
  sources:
    - pluginRef: dcgm-data-source
      extractors: [{pluginRef: dcgm-extractor}]
schedulingProfiles:
  - name: default
    plugins:
      - {pluginRef: gpu-scorer, weight: 2}
      - {pluginRef: queue-scorer, weight: 2}
      - {pluginRef: kv-cache-utilization-scorer, weight: 2}
      - {pluginRef: prefix-cache-scorer, weight: 3}
