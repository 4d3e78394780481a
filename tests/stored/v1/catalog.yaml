version: 1

# Accelerators that gpuledger does not know.
vendors:
- name: Acme
  model: X1
  countLabel: acme.example/cards
  resources: [acme.example/npu]
  drivers:
  - name: npu.acme.example
    match: {kind: npu}
    modelAttribute: product
    cardAttribute: board

# What the cluster does not say: here, that Intel's plugin runs with -shared-dev-num=10.
nodes:
- selector: pool=media
  resource: gpu.intel.com/i915
  unitsPerCard: 10
  model: Arc A770

ignore:
  drivers: [fpga.example]
