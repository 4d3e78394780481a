# It is called only for this scheduler's pods that ask for a fraction. While no replica answers they are refused, since
# one that was let in unprepared could never run.
webhooks:
- name: fractions.schedule.gpuledger
  admissionReviewVersions: [v1]
  sideEffects: None
  failurePolicy: Fail
  timeoutSeconds: 10
  clientConfig:
    service:
      path: /mutate
  rules:
  - apiGroups: [""]
    apiVersions: [v1]
    operations: [CREATE]
    resources: [pods]
  matchConditions:
  - name: asks-for-a-fraction
    expression: >-
      object.spec.schedulerName == 'SCHEDULER' && has(object.metadata.annotations) &&
      ['gpu-fraction', 'gpu-memory', 'gpu-fraction-num-devices'].exists(key, key in object.metadata.annotations)
