read:
- apiGroups: [autoscaling]
  resources: [horizontalpodautoscalers]
  verbs: [list, watch]
- apiGroups: [keda.sh]
  resources: [scaledobjects]
  verbs: [list, watch]
- apiGroups: [llmd.ai]
  resources: [variantautoscalings]
  verbs: [list, watch]
# For --count-on-node-groups.
- apiGroups: [cluster.x-k8s.io]
  resources: [machinedeployments, machinesets, machinepools, machines]
  verbs: [list, watch]
# A model's own namespace may have a copy of these.
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [wva-saturation-scaling-config, wva-model-scale-to-zero-config]
  verbs: [get]
- namespace: LEASE
  apiGroups: [""]
  resources: [configmaps]
  resourceNames: [gpuledger-scale-replicas, gpuledger-node-templates]
  verbs: [get]
write:
- apiGroups: [apps]
  resources: [deployments/scale, statefulsets/scale]
  verbs: [patch]
- apiGroups: [leaderworkerset.x-k8s.io]
  resources: [leaderworkersets/scale]
  verbs: [patch]
# Kubernetes cannot confine `create` to a name.
- namespace: LEASE
  apiGroups: [""]
  resources: [configmaps]
  verbs: [create]
- namespace: LEASE
  apiGroups: [""]
  resources: [configmaps]
  resourceNames: [gpuledger-scale-replicas]
  verbs: [patch]
