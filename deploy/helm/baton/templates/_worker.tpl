{{/* A worker's pod on one of its hosts. Takes a dict of root, role, pool, host and component. */}}
{{- define "baton.workerPod" -}}
{{- $root := .root }}
{{- $pool := .pool }}
{{- $limits := dict }}
{{- $ranks := div (mul $pool.tpSize $pool.ppSize) $pool.hosts }}
{{- /* Left alone, a worker on the CPU would size its threads and its KV pool to the node. */}}
{{- $cpu := "" }}
{{- if $pool.gpu.enabled }}
{{- $_ := set $limits $pool.gpu.resource $ranks }}
{{- else }}
{{- $cpu = dig "limits" "cpu" (dig "requests" "cpu" "" $pool.resources) $pool.resources | toString }}
{{- with dig "requests" "memory" "" $pool.resources }}{{ $_ := set $limits "memory" . }}{{ end }}
{{- end }}
{{- if $pool.rdma.enabled }}
{{- $_ := set $limits $pool.rdma.resource $pool.rdma.count }}
{{- end -}}
metadata:
  labels:
    {{- include "baton.selector" (list $root .component) | nindent 4 }}
  annotations: {{ toJson $pool.podAnnotations }}
spec:
  {{- include "baton.podSettings" (list $root $pool) | nindent 2 }}
  containers:
    - {{ include "baton.container" $root | indent 6 | trim }}
      args:
        - {{ .role }}
        - {{ printf "--model-path=%s" $root.Values.model | quote }}
        {{- with $root.Values.quantization }}
        - --quantization={{ . }}
        {{- end }}
        - --host=$(POD_IP)
        - --port=30001
        - --device={{ ternary "cuda" "cpu" $pool.gpu.enabled }}
        - --tp-size={{ $pool.tpSize }}
        - --pp-size={{ $pool.ppSize }}
        {{- with $cpu }}
        - --threads={{ div (divf (trimSuffix "m" .) (ternary 1000 1 (hasSuffix "m" .)) | int) $ranks | max 1 }}
        {{- end }}
        {{- if gt (int $pool.hosts) 1 }}
        - --nnodes={{ $pool.hosts }}
        - --node-rank={{ .host }}
        - --dist-init-addr=$(LEADER):5000
        {{- end }}
        {{- if .host }}
        # The leader's name is looked up once, so a host that has an old address must soon start again.
        - --dist-timeout=60
        {{- end }}
        {{- include "baton.args" (list $root $pool) | nindent 8 }}
      env:
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        {{- if gt (int $pool.hosts) 1 }}
        - {name: REPLICA, valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}}
        - name: LEADER
          {{- if .host }}
          value: {{ include "baton.name" $root }}-{{ .role }}-$(REPLICA).{{ include "baton.dns" (list $root (printf "%s-ranks" .role)) }}
          {{- else }}
          value: $(POD_IP)
          {{- end }}
        {{- end }}
        {{- include "baton.keys" $root | nindent 8 }}
        {{- with $root.Values.secrets.hubToken }}{{ if .name }}
        - {name: HF_TOKEN, valueFrom: {secretKeyRef: {{ toJson . }}}}
        {{- end }}{{ end }}
        {{- range $pool.env }}
        - {{ toJson . }}
        {{- end }}
      {{- if .host }}
      # As process 1 with no handler it ignores SIGTERM, and so ends only when its leader has drained.
      # It is ready with its leader, so that an upgrade takes one worker's hosts at a time.
      readinessProbe:
        exec: {command: [sh, -c, 'curl --fail --silent --insecure --noproxy "*" "{{ include "baton.scheme" $root }}://$LEADER:30001/health"']}
        periodSeconds: 5
        timeoutSeconds: 3
      {{- else }}
      ports:
        - {name: http, containerPort: 30001}
      startupProbe:
        httpGet: {{ include "baton.httpGet" (list $root "/health") }}
        periodSeconds: 5
        timeoutSeconds: 3
        failureThreshold: {{ div $pool.startSeconds 5 }}
      readinessProbe: {httpGet: {{ include "baton.httpGet" (list $root "/health") }}, periodSeconds: 5, timeoutSeconds: 3}
      # Not /health, which fails while a worker drains.
      livenessProbe: {httpGet: {{ include "baton.httpGet" (list $root "/metrics") }}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
      {{- end }}
      resources: {{ mergeOverwrite (dict "limits" $limits) $pool.resources | toJson }}
      securityContext:
        {{- include "baton.privileges" $pool.rdma.enabled | nindent 8 }}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: shm, mountPath: /dev/shm}
        - {name: tmp, mountPath: /tmp}
        {{- include "baton.secretMounts" $root | nindent 8 }}
        {{- range $pool.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    {{- if $pool.cacheClaim }}
    - {name: cache, persistentVolumeClaim: {claimName: {{ quote $pool.cacheClaim }}}}
    {{- else }}
    - {name: cache, emptyDir: {}}
    {{- end }}
    - {name: shm, emptyDir: {medium: Memory}}
    - {name: tmp, emptyDir: {}}
    {{- include "baton.secretVolumes" $root | nindent 4 }}
    {{- range $pool.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
