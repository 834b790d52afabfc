image:
  # Build deploy/Dockerfile and push it: there is no public image.
  repository: baton
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# A hub name, or a folder in one of worker.volumes.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# int8, int4 or fp8 quantizes a 16-bit model as it loads.
quantization: ""

clusterDomain: cluster.local
logFormat: json

# Each names a Secret in the release's namespace, and a key in it.
secrets:
  # What routers and workers prove to each other. With no name, the chart makes one and keeps it through upgrades.
  cluster: {name: "", key: cluster-secret}
  # What clients must send.
  apiKey: {name: "", key: api-key}
  # What `baton drain` and `baton switch-role` need.
  adminApiKey: {name: "", key: admin-api-key}
  # A file for --tenants.
  tenants: {name: "", key: tenants}
  # Turns TLS on for the API and for the routers' link to workers. It has tls.crt, tls.key and ca.crt, as cert-manager's do.
  tls: {name: ""}
  # For gated models.
  hubToken: {name: "", key: token}

router:
  replicas: 2
  policy: cache_aware
  # Switch workers between roles as the load changes. A pod stays in its pool.
  autoRoles: false
  # What replies in progress get when a pod ends.
  drainSeconds: 120
  service: {type: ClusterIP, port: 30000, annotations: {}}
  args: []
  env: []
  resources:
    requests: {cpu: "1", memory: 512Mi}
  podAnnotations: {}
  serviceAccountName: ""
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Both pools. Any of these can be set again under `prefill` or `decode`.
worker:
  replicas: 1
  tpSize: 1
  ppSize: 1
  # The pods that one worker's ranks are spread over. It must divide tpSize times ppSize.
  hosts: 1
  gpu:
    # Each pod then asks for one GPU for each of its ranks.
    enabled: false
    resource: nvidia.com/gpu
  rdma:
    enabled: false
    resource: rdma/hca
    count: 1
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # The share of the pool that its role's baton_router_role_demand should take up. 0 scales on queueDepth alone.
    utilization: 0.7
    # The mean of baton_waiting_sequences to hold.
    queueDepth: 4
  # How long a worker may take to download and load its model.
  startSeconds: 1800
  # What requests that cannot move to another worker get when a pod ends.
  drainSeconds: 120
  # A PersistentVolumeClaim for models and compiled kernels. With none, each pod downloads its own.
  cacheClaim: ""
  args: []
  env: []
  # Without a GPU, a pod has a thread for each whole CPU, and its memory request is also its limit unless you give one.
  resources:
    requests: {cpu: "2", memory: 4Gi}
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  serviceAccountName: ""
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# With no replicas, decode workers compute their own prompts.
prefill: {}
decode: {}

monitoring:
  # A PodMonitor and a PrometheusRule, for the Prometheus Operator.
  prometheusOperator: false
  # Has the PodMonitor send secrets.adminApiKey, which the metrics of each tenant need.
  tenantMetrics: false
  # A ConfigMap, for Grafana's sidecar.
  grafanaDashboard: false
  # For the PodMonitor, the PrometheusRule and the ConfigMap.
  labels: {}
