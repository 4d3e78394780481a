read:
- apiGroups: [trainer.kubeflow.org]
  resources: [trainjobs, trainingruntimes, clustertrainingruntimes]
  verbs: [get, list, watch]
- apiGroups: [jobset.x-k8s.io]
  resources: [jobsets]
  verbs: [get, list, watch]
# A template that is applied together with its job may not have been watched yet.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaimtemplates]
  verbs: [get]
# A job that needs nodes which a group can add gets no warning.
- apiGroups: [cluster.x-k8s.io]
  resources: [machinedeployments, machinesets, machinepools, machines]
  verbs: [list, watch]
# To say if the installed CRD lacks the DRA fields.
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [trainjobs.trainer.kubeflow.org]
  verbs: [get]
write:
# To see if upstream's controller runs, in whatever namespace.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [trainer.kubeflow.org]
  verbs: [list]
- apiGroups: [trainer.kubeflow.org]
  resources: [trainjobs/status]
  verbs: [patch]
# Where owner references are enforced, `blockOwnerDeletion` needs this.
- apiGroups: [trainer.kubeflow.org]
  resources: [trainjobs/finalizers]
  verbs: [update]
- apiGroups: [jobset.x-k8s.io]
  resources: [jobsets]
  verbs: [create, patch, delete]
# The frozen runtime, MPI's hostfile and Flux's scripts.
- apiGroups: [""]
  resources: [configmaps]
  verbs: [get, create, patch]
# MPI's SSH key and Flux's certificate. No Secret is ever read.
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
- apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh]
  resources: [podgroups]
  verbs: [get, create, patch]
