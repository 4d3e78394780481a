# A prompt with 256 tokens or more that the decoding pod has not cached is read by a prefill pod.
apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
plugins:
  - type: disagg-profile-handler
    parameters: {deciders: {prefill: long-prompts}}
  - type: prefix-based-pd-decider
    name: long-prompts
    parameters: {nonCachedTokens: 256}
  - type: decode-filter
  - type: prefill-filter
  - type: active-request-scorer
  - type: prefix-cache-scorer
  - type: token-load-scorer
schedulingProfiles:
  - name: decode
    plugins: [{pluginRef: decode-filter}, {pluginRef: prefix-cache-scorer}, {pluginRef: active-request-scorer}]
  - name: prefill
    plugins: [{pluginRef: prefill-filter}, {pluginRef: token-load-scorer}]
