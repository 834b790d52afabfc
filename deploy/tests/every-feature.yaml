# Values that turn on every branch of the chart, for ci/kubernetes.
image: {repository: registry.example/baton, tag: gpu, pullSecrets: [{name: registry}]}
model: /models/llama
secrets:
  cluster: {name: keys}
  apiKey: {name: keys}
  adminApiKey: {name: keys}
  tenants: {name: keys}
  tls: {name: keys}
  hubToken: {name: keys}
router:
  policy: round_robin
  autoRoles: true
  service: {type: LoadBalancer, port: 80, annotations: {example.com/internal: "true"}}
  args: [--log-requests]
  env: [{name: RUST_LOG, value: info}]
  affinity:
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app.kubernetes.io/component: router}}}
worker:
  gpu: {enabled: true}
  rdma: {enabled: true}
  cacheClaim: cache
  args: [--enable-deterministic-inference]
  env: [{name: NCCL_DEBUG, value: WARN}]
  resources: {limits: {memory: 64Gi}}
  volumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
  volumeMounts: [{name: models, mountPath: /models, readOnly: true}]
  podAnnotations: {k8s.v1.cni.cncf.io/networks: rdma}
  nodeSelector: {accelerator: gpu}
  serviceAccountName: baton
  runtimeClassName: nvidia
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
prefill: {replicas: 2, tpSize: 4, ppSize: 3, hosts: 3}
decode:
  tpSize: 2
  autoscaling: {enabled: true, utilization: 0.65, queueDepth: 0.5}
monitoring: {prometheusOperator: true, tenantMetrics: true, grafanaDashboard: true, labels: {release: prometheus}}
