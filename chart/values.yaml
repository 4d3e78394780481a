# Name a build of the Containerfile here.
image:
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Whoever can read a component's port sees every namespace, so all but the probes need a bearer token.
token:
  required: true
  # A Secret with the key `token`. By default one is generated, and kept across upgrades.
  existingSecret: ""

# The contents of a catalog file (docs/catalog.md), for every component.
catalog: {}

# The contents of a prices file (docs/usage.md), for serve's page and for scale-nodes' price expander.
prices: {}

# Who may connect to the pods. Each list holds the peers of a NetworkPolicy, such as
# - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: istio-system}}
# A podSelector alone chooses among the pods of the release's own namespace.
networkPolicy:
  enabled: true
  # The router's gRPC ports, which ask for no credentials. Empty lets nobody in.
  gateways:
  - podSelector: {}
  # The port for KV-cache events, where route.config has a zmqEndpoint. It asks for none either. Empty lets nobody in.
  modelServers:
  - podSelector: {}
  # The page, the API and /metrics. Empty lets in anyone who has the token, or without a token only this namespace.
  readers: []
  # The webhooks. Empty lets anyone in, because an API server's address differs from cluster to cluster.
  apiServers: []

# Further kinds that own your GPU pods, so that rows are named after them. For example:
# - {apiGroups: [example.com], resources: [experiments]}
owners: []

# Where controllers elect their leaders, and scale-nodes keeps its state. It is also their default, so one that is run by
# hand joins the same election.
leaseNamespace: kube-system

# Every component takes these keys too, and its own values win.
defaults:
  # Further flags of its command.
  args: []
  env: []
  # Enough for about 1,000 nodes and 30,000 pods. For 5,000 nodes, ask for 1Gi and allow 2Gi.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  # Such as eks.amazonaws.com/role-arn, for scale-nodes on AWS.
  serviceAccountAnnotations: {}
  # Further Secrets, each mounted at /etc/gpuledger/secrets/NAME, for flags that name a file.
  secrets: []
  # Further rules for its role. One with the key `namespace` holds only there.
  rules: []

serve:
  enabled: true
  replicas: 1
  # Namespaces of GPU exporters. It reads them through pods/proxy, which reaches any port of any pod there.
  exporterNamespaces: []

# A controller only advises, and its role cannot write, until `apply` is set.
schedule:
  enabled: false
  apply: false
  replicas: 2
  # Fractions of NVIDIA cards, as in KAI Scheduler. It registers a webhook, and lets the role patch pods and ConfigMaps.
  gpuSharing:
    enabled: false
    # For the reservation pods. It is made if it does not exist, and needs a copy of any imagePullSecrets.
    namespace: kai-resource-reservation
    # Empty where NVIDIA's container runtime is the default.
    runtimeClassName: nvidia
    # Whether the device plugin hands cards over through CDI.
    cdi: false
  webhook:
    certManager: false

scaleNodes:
  enabled: false
  apply: false
  replicas: 2
  # clusterapi, which is the default, aws or externalgrpc. For aws, set AWS_REGION in `env`.
  cloudProvider: ""
  # The text of the --cloud-config file, which goes into a ConfigMap. Give certificates and kubeconfigs in `secrets`.
  cloudConfig: ""

scaleReplicas:
  enabled: false
  apply: false
  replicas: 2

train:
  enabled: false
  # Also registers the webhook, which can refuse a TrainJob.
  apply: false
  replicas: 2
  webhook:
    # Without cert-manager, Helm makes a certificate for ten years, and keeps it across upgrades.
    certManager: false

# It writes nothing, and picks endpoints only once an InferencePool names its Service.
route:
  enabled: false
  replicas: 2
  # The InferencePool, as NAMESPACE/NAME. Install the chart in that namespace: a pool can name only a Service beside it.
  pool: ""
  # An EndpointPickerConfig.
  config: {}

# Compact CRDs of our own. One that exists already, and is not from this release, is left alone.
crds:
  # Queue, PodGroup and SchedulingShard.
  scheduling: false
  # TrainJob, TrainingRuntime and ClusterTrainingRuntime.
  trainer: false
  # InferencePool, InferenceObjective and InferenceModelRewrite.
  inference: false
  # ProvisioningRequest.
  provisioning: false

monitoring:
  # The first two need the Prometheus operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap with the label that Grafana's sidecar looks for.
  dashboard: false
  # Labels by which your Prometheus selects monitors and rules.
  labels: {}
