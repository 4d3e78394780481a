{{- $wanted := dict "scheduling.run.ai" .Values.crds.scheduling "kai.scheduler" .Values.crds.scheduling "trainer.kubeflow.org" .Values.crds.trainer "inference.networking.k8s.io" .Values.crds.inference "llm-d.ai" .Values.crds.inference "autoscaling.x-k8s.io" .Values.crds.provisioning }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- if get $wanted $crd.spec.group }}
{{- $existing := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- $notes := dig "metadata" "annotations" dict $existing }}
{{- $isOurs := and (eq (get $notes "meta.helm.sh/release-name") $.Release.Name) (eq (get $notes "meta.helm.sh/release-namespace") $.Release.Namespace) }}
{{- /* Someone may have applied upstream's over ours, which leaves Helm's annotations in place. */}}
{{- $isOurs = and $isOurs (not (hasKey $notes "controller-gen.kubebuilder.io/version")) }}
{{- /* `helm template` cannot look objects up, but may be told which APIs exist. */}}
{{- $exists := not (empty $existing) }}
{{- range $crd.spec.versions }}
  {{- $exists = or $exists ($.Capabilities.APIVersions.Has (printf "%s/%s/%s" $crd.spec.group .name $crd.spec.names.kind)) }}
{{- end }}
{{- if or $isOurs (not $exists) }}
{{- /* Deleting a CRD deletes every object of its kind. */}}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" }}
---
{{ merge $crd (dict "metadata" (dict "annotations" $keep)) | toYaml }}
{{- end }}
{{- end }}
{{- end }}
