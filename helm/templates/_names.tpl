{{/* The names and labels of a release's objects. */}}

{{/*
A Job's template cannot change, so each upgrade makes a new Job, with a Service and a ConfigMap of the same
name. A Service's name begins with a letter and has no dot; a pod's host name adds its index to this.
*/}}
{{- define "shardline.job" -}}
{{- $stem := regexReplaceAll "^([0-9])" (replace "." "-" .Release.Name) "run-${1}" | trunc 46 | trimSuffix "-" -}}
{{ $stem }}-{{ list .Release.Name .Release.Revision .Chart.Version .Values | toJson | sha256sum | trunc 8 }}
{{- end }}

{{/* A file's key in the ConfigMap, which may hold no slash. */}}
{{- define "shardline.key" -}}
{{ regexReplaceAll "[^A-Za-z0-9.]+" (base .) "-" | trimAll ".-" | trunc 60 }}_{{ sha256sum . | trunc 12 }}
{{- end }}

{{- define "shardline.selector" -}}
app.kubernetes.io/name: shardline
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "shardline.labels" -}}
{{ include "shardline.selector" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* It ends with the labels, so that more can follow. */}}
{{- define "shardline.metadata" -}}
namespace: {{ quote .Release.Namespace }}
labels:
  {{- include "shardline.labels" . | nindent 2 }}
{{- end }}

{{- define "shardline.account" -}}
{{ .Values.serviceAccountName | default (printf "%s-shardline" .Release.Name) | quote }}
{{- end }}

{{- define "shardline.publishes" -}}
{{ if and .Values.publishStatus (eq .Values.command "train") }}true{{ end }}
{{- end }}
