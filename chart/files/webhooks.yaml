# While no replica answers, objects are let in: the controller makes the same checks, and reports in the job's status.
webhooks:
- name: validate.train.gpuledger
  admissionReviewVersions: [v1]
  sideEffects: None
  failurePolicy: Ignore
  timeoutSeconds: 5
  clientConfig:
    service:
      path: /validate
  rules:
  - apiGroups: [trainer.kubeflow.org]
    apiVersions: [v1alpha1]
    operations: [CREATE, UPDATE]
    resources: [trainjobs, trainingruntimes, clustertrainingruntimes]
