apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "shardline.job" . }}
  {{- include "shardline.metadata" . | nindent 2 }}
data:
  run.yaml: {{ include "shardline.file" .Values.run }}
  {{- range $path, $text := .Values.files }}
  # {{ quote $path }}
  file-{{ sha256sum $path | trunc 16 }}: {{ include "shardline.file" $text }}
  {{- end }}
{{- with .Values.binaryFiles }}
binaryData:
  {{- range $path, $encoded := . }}
  file-{{ sha256sum $path | trunc 16 }}: {{ quote $encoded }}
  {{- end }}
{{- end }}
immutable: true
