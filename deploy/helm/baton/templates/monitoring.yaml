{{- $metadata := include "baton.metadata" (list . "monitoring") | fromYaml }}
{{- $_ := mergeOverwrite $metadata.labels .Values.monitoring.labels }}
{{- if .Values.monitoring.prometheusOperator }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      {{- with .Values.secrets.tls.name }}
      scheme: https
      tlsConfig:
        ca: {secret: {name: {{ quote . }}, key: ca.crt}}
        serverName: {{ include "baton.dns" (list $ "decode") | trimSuffix "." }}
      {{- end }}
      {{- if .Values.monitoring.tenantMetrics }}
      {{- $_ := required "monitoring.tenantMetrics needs secrets.adminApiKey" .Values.secrets.adminApiKey.name }}
      authorization: {credentials: {{ toJson .Values.secrets.adminApiKey }}}
      {{- end }}
      relabelings:
        - {targetLabel: job, replacement: {{ printf "%s/%s" .Release.Namespace .Release.Name | quote }}}
        - {targetLabel: release, replacement: {{ quote .Release.Name }}}
        - {targetLabel: component, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.grafanaDashboard }}
{{- $_ := set $metadata.labels "grafana_dashboard" "1" }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ toJson $metadata }}
data:
  baton.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
