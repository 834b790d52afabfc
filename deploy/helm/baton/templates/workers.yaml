{{- range $role := ternary (list "decode") (list "prefill" "decode") (empty (include "baton.hasPrefill" $)) }}
{{- $pool := include "baton.pool" (list $ $role) | fromJson }}
{{- $hosts := int $pool.hosts }}
{{- if mod (mul $pool.tpSize $pool.ppSize) $hosts }}
{{- fail (printf "%s: hosts (%d) must divide tpSize times ppSize (%d)" $role $hosts (mul $pool.tpSize $pool.ppSize)) }}
{{- end }}
{{- if and $pool.autoscaling.enabled (gt $hosts 1) }}
{{- fail (printf "%s: a pool whose workers span hosts cannot be autoscaled; set its replicas" $role) }}
{{- end }}
---
# An address for each worker that is ready. Routers follow it.
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list $ $role) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "baton.selector" (list $ $role) | nindent 4 }}
  ports:
    - {name: http, port: 30001}
---
{{ include "baton.budget" (list $ $role) }}
{{- if gt $hosts 1 }}
---
# A name for each leader, which its other hosts dial before it is ready.
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list $ (printf "%s-ranks" $role)) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "baton.selector" (list $ $role) | nindent 4 }}
{{- end }}
{{- /* With several hosts there is a StatefulSet for each, and the pods with the same index make one worker. */}}
{{- range $host := until $hosts }}
{{- $component := ternary $role (printf "%s-host%d" $role $host) (eq $host 0) }}
---
apiVersion: apps/v1
kind: {{ ternary "Deployment" "StatefulSet" (eq $hosts 1) }}
metadata:
  {{- include "baton.metadata" (list $ $component) | nindent 2 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  {{- if gt $hosts 1 }}
  serviceName: {{ include "baton.name" $ }}-{{ $role }}-ranks
  podManagementPolicy: Parallel
  {{- else }}
  progressDeadlineSeconds: {{ add $pool.startSeconds 600 }}
  {{- /* A GPU pool may have no spare device for a new pod until an old one has gone. */}}
  strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: {{ ternary 1 0 $pool.gpu.enabled }} }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "baton.selector" (list $ $component) | nindent 6 }}
  template:
    {{- include "baton.workerPod" (dict "root" $ "role" $role "pool" $pool "host" $host "component" $component) | nindent 4 }}
{{- end }}
{{- if $pool.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "baton.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "baton.name" $ }}-{{ $role }}}
  minReplicas: {{ $pool.autoscaling.minReplicas }}
  maxReplicas: {{ $pool.autoscaling.maxReplicas }}
  metrics:
    {{- /* Unified workers do the work of both roles, which no one series gives. */}}
    {{- if and $pool.autoscaling.utilization (include "baton.hasPrefill" $) }}
    - type: External
      external:
        metric:
          name: baton_router_role_demand
          selector: {matchLabels: {release: {{ quote $.Release.Name }}, role: {{ $role }}}}
        target: {type: AverageValue, averageValue: {{ quote $pool.autoscaling.utilization }}}
    {{- end }}
    - type: Pods
      pods:
        metric: {name: baton_waiting_sequences}
        target: {type: AverageValue, averageValue: {{ quote $pool.autoscaling.queueDepth }}}
  behavior:
    # A worker takes its cache with it, and a new one is slow to start. So shrink slowly.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
{{- end }}
