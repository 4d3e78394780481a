{{- /* Only what comes in is confined. The chart cannot know the addresses of API servers, clouds and model servers. */}}
{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- /* Without a token, nothing else would keep a pod from seeing every namespace. */}}
{{- $readers := $policy.readers | default (ternary list (list (dict "podSelector" dict)) .Values.token.required) }}
{{- range $command, $each := include "gpuledger.components" . | fromJson }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $each.name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "gpuledger.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $command }}
  policyTypes: [Ingress]
  ingress:
  - ports: [{port: {{ $each.port }}}]
    {{- with $readers }}
    from: {{ toJson . }}
    {{- end }}
  {{- if $each.hasWebhook }}
  - ports: [{port: 9443}]
    {{- with $policy.apiServers }}
    from: {{ toJson . }}
    {{- end }}
  {{- end }}
  {{- /* A rule with an empty `from` would let everyone in. */}}
  {{- if and (eq $command "route") $policy.gateways }}
  - ports: [{port: 9002}, {port: 9003}]
    from: {{ toJson $policy.gateways }}
  {{- end }}
  {{- if and $each.kvEventsPort $policy.modelServers }}
  - ports: [{port: {{ $each.kvEventsPort }}}]
    from: {{ toJson $policy.modelServers }}
  {{- end }}
{{- end }}
{{- end }}
