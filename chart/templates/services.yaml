{{- range $command, $each := include "gpuledger.components" . | fromJson }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $each.name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $command }}
spec:
  selector: {{- include "gpuledger.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $command }}
  ports:
  - {name: http, port: {{ $each.port }}, targetPort: http}
  {{- if $each.hasWebhook }}
  - {name: webhook, port: 443, targetPort: webhook}
  {{- end }}
  {{- if eq $command "route" }}
  - {name: grpc, port: 9002, targetPort: grpc, appProtocol: http2}
  {{- end }}
  {{- with $each.kvEventsPort }}
  - {name: kv-events, port: {{ . }}, targetPort: kv-events}
  {{- end }}
{{- if and (gt (int $each.replicas) 1) (or $each.apply (not (hasKey $each "apply"))) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $each.name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "gpuledger.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $command }}
{{- end }}
{{- end }}
