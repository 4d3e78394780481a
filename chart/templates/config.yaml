{{- $route := and .Values.route.enabled .Values.route.config }}
{{- if or .Values.catalog $route }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpuledger.name" . }}-config
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" . | nindent 4 }}
data:
  {{- with .Values.catalog }}
  catalog.yaml: {{ toYaml . | quote }}
  {{- end }}
  {{- with $route }}
  route.yaml: {{ toYaml . | quote }}
  {{- end }}
{{- end }}
{{- if and .Values.token.required (not .Values.token.existingSecret) }}
{{- $name := include "gpuledger.tokenSecret" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" . | nindent 4 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 40 | b64enc) (lookup "v1" "Secret" .Release.Namespace $name) | quote }}
{{- end }}
