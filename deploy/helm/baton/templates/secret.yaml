{{- if not .Values.secrets.cluster.name }}
{{- $key := .Values.secrets.cluster.key }}
{{- $old := lookup "v1" "Secret" .Release.Namespace (printf "%s-cluster" (include "baton.name" .)) -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "baton.metadata" (list . "cluster") | nindent 2 }}
data:
  {{ quote $key }}: {{ dig "data" $key (randAlphaNum 48 | b64enc) $old | quote }}
{{- end }}
