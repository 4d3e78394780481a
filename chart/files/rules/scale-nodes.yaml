# AUTOSCALER and STATUS_NAME stand for its --namespace and --status-config-map-name.
read:
- apiGroups: [cluster.x-k8s.io]
  resources: [machinedeployments, machinesets, machinepools, machines]
  verbs: [list, watch]
# The capacity in a provider's machine template. Each provider has kinds of its own, and some of them describe credentials,
# so the usual templates are named here. Grant `get` on others, or give those groups capacity annotations.
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [awsmachinetemplates, azuremachinetemplates, gcpmachinetemplates, openstackmachinetemplates,
    vspheremachinetemplates, metal3machinetemplates, kubevirtmachinetemplates, dockermachinetemplates]
  verbs: [get]
- apiGroups: [autoscaling.x-k8s.io]
  resources: [provisioningrequests]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [podtemplates]
  verbs: [list, watch]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list, watch]
- namespace: AUTOSCALER
  apiGroups: [""]
  resources: [configmaps]
  resourceNames: [STATUS_NAME, cluster-autoscaler-priority-expander]
  verbs: [get]
- namespace: LEASE
  apiGroups: [""]
  resources: [configmaps]
  resourceNames: [gpuledger-node-templates, gpuledger-scale-nodes-status]
  verbs: [get]
write:
- apiGroups: [cluster.x-k8s.io]
  resources: [machinedeployments/scale, machinesets/scale, machinepools/scale, machines]
  verbs: [get, patch]
- apiGroups: [autoscaling.x-k8s.io]
  resources: [provisioningrequests]
  verbs: [get]
- apiGroups: [autoscaling.x-k8s.io]
  resources: [provisioningrequests/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
- namespace: LEASE
  apiGroups: [""]
  resources: [configmaps]
  resourceNames: [gpuledger-node-templates, gpuledger-scale-nodes-status]
  verbs: [patch]
- namespace: AUTOSCALER
  apiGroups: [""]
  resources: [configmaps]
  resourceNames: [STATUS_NAME]
  verbs: [patch]
# Kubernetes cannot confine `create` to names.
- namespace: AUTOSCALER
  apiGroups: [""]
  resources: [configmaps]
  verbs: [create]
- namespace: LEASE
  apiGroups: [""]
  resources: [configmaps]
  verbs: [create]
