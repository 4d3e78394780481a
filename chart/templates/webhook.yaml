{{- range $command, $each := include "gpuledger.components" . | fromJson }}
{{- if $each.hasWebhook }}
{{- $service := $each.name }}
{{- $name := printf "%s-webhook" $service }}
{{- $host := printf "%s.%s.svc" $service $.Release.Namespace }}
{{- $client := dict "service" (dict "name" $service "namespace" $.Release.Namespace) }}
{{- if $each.webhook.certManager }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
spec:
  secretName: {{ $name }}
  commonName: {{ $name }}
  dnsNames: [{{ quote $host }}]
  # With a new key, the API server would distrust the old certificate before the pods have the new one.
  privateKey: {rotationPolicy: Never}
  issuerRef: {name: {{ $name }}}
{{- else }}
{{- $data := (lookup "v1" "Secret" $.Release.Namespace $name).data | default dict }}
{{- if not (hasKey $data "ca.crt") }}
  {{- $ca := genCA $name 3650 }}
  {{- $cert := genSignedCert $name nil (list $host) 3650 $ca }}
  {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) }}
{{- end }}
{{- $_ := set $client "caBundle" (get $data "ca.crt") }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ ternary "Validating" "Mutating" (eq $command "train") }}WebhookConfiguration
metadata:
  name: {{ printf "%s.%s" $service $.Release.Namespace }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
  {{- if $each.webhook.certManager }}
  annotations:
    cert-manager.io/inject-ca-from: {{ printf "%s/%s" $.Release.Namespace $name }}
  {{- end }}
{{- $others := dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" (list $.Release.Namespace) }}
webhooks:
{{- $scheduler := include "gpuledger.flag" (list "--scheduler-name" $each.args) | default "gpuledger" }}
{{- $file := ternary "files/webhooks.yaml" "files/gpu-sharing-webhook.yaml" (eq $command "train") }}
{{- range ($.Files.Get $file | replace "SCHEDULER" $scheduler | fromYaml).webhooks }}
- {{ merge . (dict "clientConfig" (deepCopy $client) "namespaceSelector" (dict "matchExpressions" (list $others))) | toJson }}
{{- end }}
{{- end }}
{{- end }}
