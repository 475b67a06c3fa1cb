{{/* The pod's one container. The variables are read by shardline.backends.kubernetes.pod. */}}
{{- define "shardline.container" -}}
{{- $needs := .needs -}}
name: shardline
image: {{ .Values.image | default (printf "shardline:%s-%s" .Chart.AppVersion $needs.flavor) | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
command: [python, -P, -m, shardline.backends.kubernetes.pod]
args:
  - {{ .Values.command }}
  - /shardline/run.yaml
  {{- range .Values.overrides }}
  - {{ include "shardline.unexpanded" . }}
  {{- end }}
  - resources.nodes={{ $needs.nodes }}
  - resources.per_node={{ $needs.perNode }}
  {{- with $needs.port }}
  - log.prometheus.port={{ . }}
  - {{ print "log.prometheus.address=" $.Values.metrics.address | include "shardline.unexpanded" }}
ports:
  - {name: metrics, containerPort: {{ . }}}
  {{- end }}
{{- $env := dict
  "SHARDLINE_JOB" (printf "kubernetes:%s/%s" .Release.Namespace .Release.Name)
  "SHARDLINE_REJOIN" "1"
  "SHARDLINE_RELEASE" .Release.Name
  "SHARDLINE_RUNS" .Values.runs.mountPath
  "SHARDLINE_DATA" .storage.data
  "SHARDLINE_VOLUMES" (join ":" .storage.lasting)
  "SHARDLINE_TERMINATION_LOG" "/dev/termination-log"
  "HF_HOME" (printf "%s/.huggingface" .Values.runs.mountPath)
  "HOME" "/tmp"
  "TMPDIR" "/tmp" }}
{{- if ne $needs.nodes "1" }}
  {{- $_ := set $env "SHARDLINE_ADDRESS" (printf "%s-0.%s" .job .job) }}
{{- end }}
{{- if .publishes }}
  {{- $_ := set $env "SHARDLINE_SERVICE_ACCOUNT" "/var/run/secrets/kubernetes.io/serviceaccount" }}
{{- end }}
{{- with $needs.cpus }}
  {{- /* A pod sees all the cores of its node. */}}
  {{- $_ := set $env "OMP_NUM_THREADS" (max 1 (div . $needs.perNode)) }}
{{- end }}
{{- range $name, $value := .Values.env }}{{ $_ := set $env $name $value }}{{ end }}
env:
  - name: SHARDLINE_NODE
    valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
  - name: SHARDLINE_JOB_UID
    valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
  - name: SHARDLINE_HOST
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  {{- range $name, $value := $env }}
  {{- if not (hasKey ($.Values.secretEnv | default dict) $name) }}
  - name: {{ quote $name }}
    value: {{ include "shardline.unexpanded" $value }}
  {{- end }}
  {{- end }}
  {{- range $name, $key := .Values.secretEnv }}
  - name: {{ quote $name }}
    valueFrom: {secretKeyRef: {{ toJson $key }}}
  {{- end }}
{{- with .Values.secrets }}
envFrom:
  {{- range . }}
  - secretRef: {name: {{ quote . }}}
  {{- end }}
{{- end }}
{{- $limits := deepCopy (.Values.extraResources | default dict) }}
{{- if ne $needs.flavor "cpu" }}
  {{- $resource := .Values.gpu.resource | default (ternary "amd.com/gpu" "nvidia.com/gpu" (eq $needs.flavor "rocm")) }}
  {{- $_ := set $limits $resource $needs.perNode }}
{{- end }}
{{- with $needs.mebibytes }}{{ $_ := set $limits "memory" (print . "Mi") }}{{ end }}
{{- if or $limits $needs.cpus }}
resources:
  {{- with $needs.cpus }}
  # With no limit, since a throttled rank holds up all the others.
  requests: {cpu: {{ quote . }}}
  {{- end }}
  {{- with $limits }}
  limits:
    {{- include "shardline.texts" . | trim | nindent 4 }}
  {{- end }}
{{- end }}
securityContext: {{ toJson .Values.securityContext }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: run, mountPath: /shardline, readOnly: true}
  - {name: shm, mountPath: /dev/shm}
  - {name: tmp, mountPath: /tmp}
  {{- toYaml .storage.mounts | nindent 2 }}
{{- end }}
