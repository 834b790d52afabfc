{{/* Short enough for the longest suffix, within the 52 characters of a StatefulSet's name. */}}
{{- define "baton.name" -}}
{{ ternary .Release.Name (printf "%s-baton" .Release.Name) (contains "baton" .Release.Name) | trunc 36 | trimSuffix "-" }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "baton.selector" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the root and a component, after which the object is named. */}}
{{- define "baton.metadata" -}}
{{- $ := first . -}}
name: {{ include "baton.name" $ }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "baton.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{/* Takes the root and a service's suffix. The last dot spares each lookup the search path. */}}
{{- define "baton.dns" -}}
{{- $ := first . -}}
{{ include "baton.name" $ }}-{{ last . }}.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}.
{{- end }}

{{/* Takes the root and a role, and gives that pool's values as JSON. */}}
{{- define "baton.pool" -}}
{{- $values := (first .).Values }}
{{- mergeOverwrite (deepCopy $values.worker) (get $values (last .)) | toJson }}
{{- end }}

{{- define "baton.hasPrefill" -}}
{{- $pool := include "baton.pool" (list . "prefill") | fromJson }}
{{- if or $pool.replicas $pool.autoscaling.enabled }}true{{ end }}
{{- end }}

{{/* Takes the root and a router's or a pool's values. */}}
{{- define "baton.podSettings" -}}
automountServiceAccountToken: false
# Those variables would begin with BATON_ too.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add (last .).drainSeconds 15 }}
imagePullSecrets: {{ toJson (first .).Values.image.pullSecrets }}
{{- with (last .).serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with (last .).runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
affinity: {{ toJson (last .).affinity }}
securityContext: {runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
{{- end }}

{{- define "baton.container" -}}
name: baton
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes whether it uses RDMA. That pins the whole KV pool, and an added capability takes effect only for root. */}}
{{- define "baton.privileges" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
{{- if . }}
runAsUser: 0
capabilities: {drop: [ALL], add: [IPC_LOCK]}
{{- else }}
runAsNonRoot: true
capabilities: {drop: [ALL]}
{{- end }}
{{- end }}

{{/* Takes the root and a router's or a pool's values. */}}
{{- define "baton.args" -}}
{{- $values := (first .).Values -}}
- --log-format={{ $values.logFormat }}
- --drain-timeout={{ (last .).drainSeconds }}
{{- if $values.secrets.tenants.name }}
- --tenants=/run/tenants/tenants
{{- end }}
{{- if $values.secrets.tls.name }}
- --ssl-certfile=/run/tls/tls.crt
- --ssl-keyfile=/run/tls/tls.key
{{- end }}
{{- range (last .).args }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* Workers get the keys too, since anything in the cluster can reach their ports. */}}
{{- define "baton.keys" -}}
{{- $secrets := .Values.secrets -}}
- name: BATON_CLUSTER_SECRET
  valueFrom:
    secretKeyRef:
      name: {{ $secrets.cluster.name | default (printf "%s-cluster" (include "baton.name" .)) | quote }}
      key: {{ quote $secrets.cluster.key }}
{{- range $variable, $secret := dict "BATON_SERVER_API_KEY" $secrets.apiKey "BATON_ADMIN_API_KEY" $secrets.adminApiKey }}
{{- if $secret.name }}
- {name: {{ $variable }}, valueFrom: {secretKeyRef: {{ toJson $secret }}}}
{{- end }}
{{- end }}
{{- end }}

{{- define "baton.secretVolumes" -}}
{{- with .Values.secrets.tenants }}{{ if .name }}
- {name: tenants, secret: {secretName: {{ quote .name }}, items: [{key: {{ quote .key }}, path: tenants}]}}
{{- end }}{{ end }}
{{- with .Values.secrets.tls.name }}
- {name: tls, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- end }}

{{- define "baton.secretMounts" -}}
{{- range $name := list "tenants" "tls" }}{{ if (get $.Values.secrets $name).name }}
- {name: {{ $name }}, mountPath: /run/{{ $name }}, readOnly: true}
{{- end }}{{ end }}
{{- end }}

{{- define "baton.scheme" -}}
{{ if .Values.secrets.tls.name }}https{{ else }}http{{ end }}
{{- end }}

{{/* Takes the root and a path. */}}
{{- define "baton.httpGet" -}}
{path: {{ last . }}, port: http, scheme: {{ include "baton.scheme" (first .) | upper }}}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "baton.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "baton.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "baton.selector" . | nindent 6 }}
{{- end }}
