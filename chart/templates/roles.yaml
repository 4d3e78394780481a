{{- /* A rule with the key `namespace` goes into a Role there, and any other into the ClusterRole. RELEASE and LEASE stand for those namespaces. */}}
{{- range $command, $each := include "gpuledger.components" . | fromJson }}
{{- $rules := list }}
{{- /* A component's flags can move the objects that its role names. */}}
{{- $leaseNamespace := include "gpuledger.flag" (list "--leader-elect-resource-namespace" $each.args) | default $.Values.leaseNamespace }}
{{- $lease := include "gpuledger.flag" (list "--leader-elect-resource-name" $each.args) | default (printf "gpuledger-%s" $command) }}
{{- $autoscaler := include "gpuledger.flag" (list "--namespace" $each.args) | default "kube-system" }}
{{- $status := include "gpuledger.flag" (list "--status-config-map-name" $each.args) | default "cluster-autoscaler-status" }}
{{- $files := ternary (list $command) (list "common" $command) (eq $command "route") }}
{{- if dig "gpuSharing" "enabled" false $each }}{{ $files = append $files "gpu-sharing" }}{{ end }}
{{- range $file := $files }}
  {{- $found := $.Files.Get (printf "files/rules/%s.yaml" $file) | replace "STATUS_NAME" (quote $status) | fromYaml }}
  {{- $rules = concat $rules ($found.read | default list) (ternary ($found.write | default list) list ($each.apply | default false)) }}
{{- end }}
{{- if ne $command "route" }}
  {{- range $.Values.owners }}{{ $rules = append $rules (merge (dict "verbs" (list "list" "watch")) .) }}{{ end }}
{{- end }}
{{- range $each.exporterNamespaces }}
  {{- $rules = append $rules (dict "namespace" . "apiGroups" (list "") "resources" (list "pods/proxy") "verbs" (list "get")) }}
{{- end }}
{{- if $each.apply }}
  {{- $leases := dict "namespace" $leaseNamespace "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") }}
  {{- $rules = append $rules (merge (dict "verbs" (list "create")) $leases) }}
  {{- $rules = append $rules (merge (dict "verbs" (list "get" "patch") "resourceNames" (list $lease)) $leases) }}
{{- end }}
{{- $byNamespace := dict }}
{{- range concat $rules ($each.rules | default list) }}
  {{- $namespace := .namespace | default "" | replace "RELEASE" $.Release.Namespace | replace "LEASE" $leaseNamespace | replace "AUTOSCALER" $autoscaler | replace "RESERVATION" $.Values.schedule.gpuSharing.namespace }}
  {{- $_ := set $byNamespace $namespace (append (get $byNamespace $namespace | default list) (omit . "namespace")) }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $each.name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
  {{- with $each.serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- range $namespace, $granted := $byNamespace }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- /* Two releases of one name, in different namespaces, must not share these. */}}
{{- $name := printf "%s:%s" $.Release.Namespace $each.name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name | quote }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
rules: {{- toYaml $granted | nindent 0 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name | quote }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name | quote }}}
subjects:
- {kind: ServiceAccount, name: {{ $each.name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
