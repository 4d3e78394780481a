{{- with (include "gpuledger.components" . | fromJson).schedule }}
{{- if .hasWebhook }}
{{- $namespace := .gpuSharing.namespace }}
{{- $existing := lookup "v1" "Namespace" "" $namespace }}
{{- $notes := dig "metadata" "annotations" dict $existing }}
{{- if or (empty $existing) (and (eq (get $notes "meta.helm.sh/release-name") $.Release.Name) (eq (get $notes "meta.helm.sh/release-namespace") $.Release.Namespace)) }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace | quote }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
  # Its pods hold the cards that running pods share.
  annotations: {helm.sh/resource-policy: keep, argocd.argoproj.io/sync-options: "Prune=false,Delete=false"}
{{- end }}
{{- $account := printf "%s-reservation" (include "gpuledger.name" $) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ $namespace | quote }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ printf "%s:%s" $namespace $account | quote }}
  namespace: {{ $namespace | quote }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
rules:
- {apiGroups: [""], resources: [pods], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ printf "%s:%s" $namespace $account | quote }}
  namespace: {{ $namespace | quote }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ printf "%s:%s" $namespace $account | quote }}}
subjects:
- {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $namespace | quote }}}
{{- end }}
{{- end }}
