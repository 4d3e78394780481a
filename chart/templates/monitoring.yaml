{{- $labels := merge (include "gpuledger.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "gpuledger.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpuledger.selector" . | nindent 6 }}
  endpoints:
  - port: http
    interval: 30s
    {{- if .Values.token.required }}
    authorization:
      credentials: {name: {{ include "gpuledger.tokenSecret" . | quote }}, key: token}
    {{- end }}
    relabelings:
    # The alerts select on it.
    - sourceLabels: [__meta_kubernetes_service_label_app_kubernetes_io_component]
      targetLabel: job
      replacement: gpuledger-$1
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpuledger.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpuledger.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
    grafana_dashboard: "1"
data:
  gpuledger.json: {{ .Files.Get "files/dashboard.yaml" | fromYaml | toJson | quote }}
{{- end }}
