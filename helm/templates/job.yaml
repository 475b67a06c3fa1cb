{{- $job := include "shardline.job" . }}
{{- $needs := include "shardline.needs" . | fromJson }}
{{- $storage := include "shardline.storage" . | fromJson }}
{{- $publishes := include "shardline.publishes" . }}
{{- $types := .Values.gpu.types | default dict }}
{{- $selector := merge dict (get $types $needs.gpu | default dict) (.Values.nodeSelector | default dict) }}
{{- if and $types (not (has $needs.gpu (concat (keys $types) (list "any" "none")))) }}
{{- fail (printf "resources.gpu is %s, but gpu.types has only %s." $needs.gpu (keys $types | sortAlpha | join ", ")) }}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $job }}
  {{- include "shardline.metadata" . | nindent 2 }}
    {{- with .Values.queue }}
    kueue.x-k8s.io/queue-name: {{ quote . }}
    {{- end }}
    {{- with .Values.labels }}{{ include "shardline.texts" . | trim | nindent 4 }}{{ end }}
spec:
  completionMode: Indexed
  completions: {{ $needs.nodes }}
  parallelism: {{ $needs.nodes }}
  {{- if eq .Values.command "doctor" }}
  # One node's bad news must not cut the others' short.
  backoffLimitPerIndex: 0
  {{- else }}
  backoffLimit: {{ mul .Values.retries $needs.nodes }}
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # 78: running again cannot help. 76: `shardline stop` on the run folder.
      - action: FailJob
        onExitCodes: {containerName: shardline, operator: In, values: [76, 78]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # 75: stopped with its work saved. 143: SIGTERM came while Python was still starting.
      - action: Ignore
        onExitCodes: {containerName: shardline, operator: In, values: [75, 143]}
  {{- end }}
  template:
    metadata:
      labels:
        {{- include "shardline.labels" . | nindent 8 }}
        {{- with .Values.labels }}{{ include "shardline.texts" . | trim | nindent 8 }}{{ end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- include "shardline.texts" . | trim | nindent 8 }}
      {{- end }}
    spec:
      restartPolicy: Never
      subdomain: {{ $job }}
      # checkpoint.grace, and time to report.
      terminationGracePeriodSeconds: {{ add $needs.grace 15 }}
      # The pod's pause process then reaps the compile workers of a killed rank.
      shareProcessNamespace: true
      enableServiceLinks: false
      automountServiceAccountToken: {{ not (empty $publishes) }}
      {{- if or $publishes .Values.serviceAccountName }}
      serviceAccountName: {{ include "shardline.account" . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with $selector }}
      nodeSelector:
        {{- include "shardline.texts" . | trim | nindent 8 }}
      {{- end }}
      {{- range $key, $value := merge (pick .Values "affinity" "priorityClassName" "tolerations") (dict "securityContext" .Values.podSecurityContext) }}
      {{- if $value }}{{ dict $key $value | toYaml | nindent 6 }}{{ end }}
      {{- end }}
      {{- with .Values.podSpec }}{{ toYaml . | nindent 6 }}{{ end }}
      containers:
        - {{ include "shardline.container" (merge (dict "job" $job "needs" $needs "storage" $storage "publishes" $publishes) (pick . "Values" "Release" "Chart")) | indent 10 | trim }}
      volumes:
        - name: run
          configMap:
            name: {{ $job }}
            items:
              - {key: run.yaml, path: run.yaml}
              {{- range keys (.Values.files | default dict) (.Values.binaryFiles | default dict) | sortAlpha }}
              {{- if or (ne . (clean .)) (regexMatch "^(/|\\.\\.(/|$))" .) }}
              {{- fail (printf "files: %q must be a plain relative path, such as layers/block.py." .) }}
              {{- end }}
              - {key: {{ include "shardline.key" . | quote }}, path: {{ print "files/" . | include "shardline.quoted" }}}
              {{- end }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.shm }}}
        - name: tmp
          emptyDir: {}
        {{- range $storage.volumes }}
        {{- list . | toYaml | nindent 8 }}
        {{- end }}
