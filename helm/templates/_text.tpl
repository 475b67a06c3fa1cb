{{/* Users' text into YAML, unchanged. */}}

{{/* Helm reads each number of a values file as a float, and would print 1000000 as 1e+06. */}}
{{- define "shardline.text" -}}
{{- if and (kindIs "float64" .) (eq (floor .) .) }}{{ int64 . }}{{ else }}{{ . }}{{ end -}}
{{- end }}

{{/* Helm cuts the words of its own placeholder out of whatever it renders. */}}
{{- define "shardline.quoted" -}}
{{ ternary (toString .) (include "shardline.text" .) (kindIs "string" .) | quote | replace "<no value>" "\\u003cno value>" }}
{{- end }}

{{/* In arguments and variables, Kubernetes expands $(NAME) and turns $$ into $. */}}
{{- define "shardline.unexpanded" -}}
{{ include "shardline.quoted" . | replace "$" "$$" }}
{{- end }}

{{- define "shardline.texts" -}}
{{- range $key, $value := . }}
{{ quote $key }}: {{ include "shardline.quoted" $value }}
{{- end }}
{{- end }}

{{/* A file as a readable block where that is exact, and else in quotes. */}}
{{- define "shardline.file" -}}
{{- if and (regexMatch "^[!-~]([ -~\\n]*[!-~])?\\n$" .) (not (contains "<no value>" .)) -}}
|{{ trimSuffix "\n" . | nindent 4 }}
{{- else -}}
{{ include "shardline.quoted" . }}
{{- end }}
{{- end }}
