{{- define "gpuledger.name" -}}
{{- if contains .Chart.Name .Release.Name }}{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- else }}{{ printf "%s-%s" .Release.Name .Chart.Name | trunc 40 | trimSuffix "-" }}{{ end }}
{{- end }}

{{- define "gpuledger.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpuledger.labels" -}}
{{ include "gpuledger.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "gpuledger.tokenSecret" -}}
{{ .Values.token.existingSecret | default (printf "%s-token" (include "gpuledger.name" .)) }}
{{- end }}

{{/* Takes a flag and a list of arguments, and gives the flag's last value there. */}}
{{- define "gpuledger.flag" -}}
{{- $flag := first . }}{{ $found := "" }}{{ $previous := "" }}
{{- range last . }}
  {{- if eq $previous $flag }}{{ $found = . }}{{ else if hasPrefix (print $flag "=") . }}{{ $found = trimPrefix (print $flag "=") . }}{{ end }}
  {{- $previous = . }}
{{- end }}
{{- $found }}
{{- end }}

{{/* By command, the values of each component that is switched on, with its name, its ports and the files of its flags. */}}
{{- define "gpuledger.components" -}}
{{- $found := dict }}
{{- $ports := dict "serve" 9477 "schedule" 9478 "scaleNodes" 9479 "scaleReplicas" 9480 "train" 9481 "route" 9090 }}
{{- range $key, $port := $ports }}
  {{- $values := get $.Values $key }}
  {{- if $values.enabled }}
    {{- $command := kebabcase $key }}
    {{- $each := deepCopy $.Values.defaults }}
    {{- range $name, $value := $values }}{{ $_ := set $each $name $value }}{{ end }}
    {{- $_ := set $each "args" (concat $.Values.defaults.args ($values.args | default list)) }}
    {{- $_ := set $each "port" $port }}
    {{- $_ := set $each "hasWebhook" (and $each.apply (or (eq $command "train") (dig "gpuSharing" "enabled" false $each))) }}
    {{- $_ := set $each "name" (printf "%s-%s" (include "gpuledger.name" $) $command) }}
    {{- $files := dict }}
    {{- with $.Values.catalog }}{{ $_ := set $files "catalog" (list "catalog.yaml" (toYaml .)) }}{{ end }}
    {{- with and (has $command (list "serve" "scale-nodes")) $.Values.prices }}{{ $_ := set $files "prices" (list "prices.yaml" (toYaml .)) }}{{ end }}
    {{- with $each.cloudConfig }}{{ $_ := set $files "cloud-config" (list "cloud-config" .) }}{{ end }}
    {{- with $each.config }}{{ $_ := set $files "config" (list "route.yaml" (toYaml .)) }}{{ end }}
    {{- $_ := set $each "files" $files }}
    {{- $_ := set $each "kvEventsPort" (toJson $each.config | regexFind `"zmqEndpoint":"tcp://[^"]*:[0-9]+` | regexFind "[0-9]+$") }}
    {{- $_ := set $found $command $each }}
  {{- end }}
{{- end }}
{{- toJson $found }}
{{- end }}
