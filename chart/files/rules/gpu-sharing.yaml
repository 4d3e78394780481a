# What the scheduler needs besides, to give out fractions. RESERVATION stands for the namespace of the reservation pods.
write:
# A sharer's label, and the two ConfigMaps that name its cards.
- apiGroups: [""]
  resources: [pods]
  verbs: [patch]
- apiGroups: [""]
  resources: [configmaps]
  verbs: [get, create, patch]
- namespace: RESERVATION
  apiGroups: [""]
  resources: [pods]
  verbs: [create, delete, deletecollection]
