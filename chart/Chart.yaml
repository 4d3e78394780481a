apiVersion: v2
name: gpuledger
description: Counts every GPU of a Kubernetes cluster exactly once, with optional controllers on that one ledger
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
