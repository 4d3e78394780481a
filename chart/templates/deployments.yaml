{{- $repository := required "Set image.repository to a build of the Containerfile." .Values.image.repository }}
{{- $image := printf "%s:%s" $repository (toString (.Values.image.tag | default .Chart.AppVersion)) }}
{{- $components := include "gpuledger.components" . | fromJson }}
{{- range $command, $each := $components }}
{{- $hasWebhook := $each.hasWebhook }}
{{- $hasConfig := $each.files }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $each.name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpuledger.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $command }}
spec:
  {{- /* Advice elects no leader, so a second replica would only repeat it. */}}
  replicas: {{ if and (hasKey $each "apply") (not $each.apply) }}{{ min 1 $each.replicas }}{{ else }}{{ $each.replicas }}{{ end }}
  selector:
    matchLabels: {{- include "gpuledger.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $command }}
  template:
    metadata:
      labels: {{- include "gpuledger.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $command }}
      annotations:
        {{- /* These files are read at start-up. */}}
        gpuledger/config-digest: {{ toJson $each.files | sha256sum | quote }}
        {{- with $each.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ $each.name }}
      enableServiceLinks: false
      # The router drains for 30 seconds.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      {{- with pick $each "nodeSelector" "tolerations" "priorityClassName" }}{{ toYaml . | nindent 6 }}{{ end }}
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {{- include "gpuledger.selector" $ | nindent 12 }}
            app.kubernetes.io/component: {{ $command }}
      containers:
      - name: {{ $command }}
        image: {{ quote $image }}
        imagePullPolicy: {{ $.Values.image.pullPolicy }}
        args:
        - {{ $command }}
        {{- if eq $command "route" }}
        - --host=0.0.0.0
        - --grpc-port=9002
        - --grpc-health-port=9003
        - --metrics-port={{ $each.port }}
        {{- else }}
        - --listen=0.0.0.0:{{ $each.port }}
        {{- end }}
        {{- if $.Values.token.required }}
        - --token-file=/etc/gpuledger/token/token
        {{- end }}
        {{- range $flag, $file := $each.files }}
        - --{{ $flag }}=/etc/gpuledger/config/{{ first $file }}
        {{- end }}
        {{- with $each.cloudProvider }}
        - --cloud-provider={{ . }}
        {{- end }}
        {{- /* The others must judge the scheduler's pods by its own rules. */}}
        {{- if and $components.schedule (not (has $command (list "schedule" "route"))) }}
        {{- range $theirs, $its := dict "--scheduler-name" "--scheduler-name" "--scheduler-node-selector" "--node-selector" }}
        {{- with and (not (include "gpuledger.flag" (list $theirs $each.args))) (include "gpuledger.flag" (list $its $components.schedule.args)) }}
        - {{ printf "%s=%s" $theirs . | quote }}
        {{- end }}
        {{- end }}
        {{- end }}
        {{- if $each.exporterNamespaces }}
        - --exporters
        {{- end }}
        {{- if hasKey $each "apply" }}
        - --leader-elect-resource-namespace={{ $.Values.leaseNamespace }}
        {{- end }}
        {{- if $each.apply }}
        - --apply
        {{- end }}
        {{- if eq $command "scale-replicas" }}
        - --config-namespace={{ $.Release.Namespace }}
        {{- end }}
        {{- if $hasWebhook }}
        {{- with $each.gpuSharing }}
        - {{ printf "--reservation-image=%s" $image | quote }}
        - {{ printf "--reservation-namespace=%s" .namespace | quote }}
        - --reservation-service-account={{ include "gpuledger.name" $ }}-reservation
        - {{ printf "--runtime-class=%s" .runtimeClassName | quote }}
        {{- if .cdi }}
        - --cdi-enabled
        {{- end }}
        {{- else }}
        - --own-namespace={{ $.Release.Namespace }}
        {{- end }}
        - --webhook-listen=0.0.0.0:9443
        - --webhook-cert=/etc/gpuledger/webhook/tls.crt
        - --webhook-key=/etc/gpuledger/webhook/tls.key
        {{- end }}
        {{- if eq $command "route" }}
        - {{ printf "--pool=%s" (required "Set route.pool to NAMESPACE/NAME of an InferencePool." $each.pool) | quote }}
        {{- end }}
        {{- range $each.args }}
        - {{ quote . }}
        {{- end }}
        env: {{ toJson $each.env }}
        ports:
        - {name: http, containerPort: {{ $each.port }}}
        {{- if $hasWebhook }}
        - {name: webhook, containerPort: 9443}
        {{- end }}
        {{- if eq $command "route" }}
        - {name: grpc, containerPort: 9002}
        - {name: grpc-health, containerPort: 9003}
        {{- end }}
        {{- with $each.kvEventsPort }}
        - {name: kv-events, containerPort: {{ . }}}
        {{- end }}
        # The port opens after the first list, which takes minutes on the largest clusters.
        startupProbe:
          httpGet: {path: /healthz, port: http}
          periodSeconds: 2
          failureThreshold: 300
        livenessProbe:
          httpGet: {path: /healthz, port: http}
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          httpGet: {path: /readyz, port: http}
          timeoutSeconds: 5
        resources: {{ toJson $each.resources }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- if $.Values.token.required }}
        - {name: token, mountPath: /etc/gpuledger/token, readOnly: true}
        {{- end }}
        {{- if $hasConfig }}
        - {name: config, mountPath: /etc/gpuledger/config, readOnly: true}
        {{- end }}
        {{- if $hasWebhook }}
        - {name: webhook, mountPath: /etc/gpuledger/webhook, readOnly: true}
        {{- end }}
        {{- range $at, $secret := $each.secrets }}
        - {name: secret-{{ $at }}, mountPath: {{ printf "/etc/gpuledger/secrets/%s" $secret | quote }}, readOnly: true}
        {{- end }}
      volumes:
      # In memory, so that it does not keep an autoscaler from draining the node.
      - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
      {{- if $.Values.token.required }}
      - {name: token, secret: {secretName: {{ include "gpuledger.tokenSecret" $ | quote }}}}
      {{- end }}
      {{- if $hasConfig }}
      - {name: config, configMap: {name: {{ include "gpuledger.name" $ }}-config}}
      {{- end }}
      {{- if $hasWebhook }}
      - {name: webhook, secret: {secretName: {{ $each.name }}-webhook}}
      {{- end }}
      {{- range $at, $secret := $each.secrets }}
      - {name: secret-{{ $at }}, secret: {secretName: {{ quote $secret }}}}
      {{- end }}
{{- end }}
