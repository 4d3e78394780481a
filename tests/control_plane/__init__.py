"""A real etcd, kube-apiserver, controller manager and scheduler on loopback. Only the kubelet is a stand-in."""
