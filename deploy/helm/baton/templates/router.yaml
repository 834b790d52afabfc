{{- $router := .Values.router -}}
{{- $https := ternary "https://" "" (ne .Values.secrets.tls.name "") -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list . "router") | nindent 2 }}
  annotations: {{ toJson $router.service.annotations }}
spec:
  type: {{ $router.service.type }}
  selector:
    {{- include "baton.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ $router.service.port }}, targetPort: http}
---
{{ include "baton.budget" (list . "router") }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" (list . "router") | nindent 2 }}
spec:
  replicas: {{ $router.replicas }}
  selector:
    matchLabels:
      {{- include "baton.selector" (list . "router") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "baton.selector" (list . "router") | nindent 8 }}
      annotations: {{ toJson $router.podAnnotations }}
    spec:
      {{- include "baton.podSettings" (list . $router) | nindent 6 }}
      containers:
        - {{ include "baton.container" . | indent 10 | trim }}
          args:
            - route
            - --host=0.0.0.0
            - --port=30000
            - --policy={{ $router.policy }}
            {{- if $router.autoRoles }}
            - --auto-roles
            {{- end }}
            {{- if include "baton.hasPrefill" . }}
            - --discover=prefill={{ $https }}{{ include "baton.dns" (list . "prefill") }}:30001
            {{- end }}
            - --discover=decode={{ $https }}{{ include "baton.dns" (list . "decode") }}:30001
            {{- if $https }}
            - --ssl-ca-certs=/run/tls/ca.crt
            {{- end }}
            {{- include "baton.args" (list . $router) | nindent 12 }}
          env:
            {{- include "baton.keys" . | nindent 12 }}
            {{- range $router.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 30000}
          readinessProbe: {httpGet: {{ include "baton.httpGet" (list . "/health") }}, periodSeconds: 5, timeoutSeconds: 3}
          # Not /health, which fails while there is no worker.
          livenessProbe: {httpGet: {{ include "baton.httpGet" (list . "/metrics") }}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          # At SIGTERM it stops listening, so the Service must have stopped sending by then.
          lifecycle: {preStop: {sleep: {seconds: 10}}}
          resources: {{ toJson $router.resources }}
          securityContext:
            {{- include "baton.privileges" false | nindent 12 }}
          volumeMounts:
            {{- include "baton.secretMounts" . | nindent 12 }}
      volumes:
        {{- include "baton.secretVolumes" . | nindent 8 }}
