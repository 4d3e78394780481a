{{- $data := dict }}
{{- range include "gpuledger.components" . | fromJson }}
  {{- range .files }}{{ $_ := set $data (first .) (last .) }}{{ end }}
{{- end }}
{{- if $data }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpuledger.name" . }}-config
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" . | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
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
