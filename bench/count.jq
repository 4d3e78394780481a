# The peer in the benchmark: adds up a dump of bench/make_cluster.py in one pass over its items.
# It is right for that dump, where every unit and device is a whole card. It knows nothing of sharing or partitions.
def gpus: (.["nvidia.com/gpu"] // .["amd.com/gpu"] // .["gpu.intel.com/i915"] // 0) | tonumber;

reduce .items[] as $item ({gpus: 0, allocated: 0};
  if $item.kind == "Pod" then
    if $item.spec.nodeName and $item.status.phase != "Succeeded" and $item.status.phase != "Failed"
    then .allocated += ([$item.spec.containers[].resources.limits | gpus] | add)
    else . end
  elif $item.kind == "Node" then .gpus += ($item.status.capacity | gpus)
  elif $item.kind == "ResourceSlice" then .gpus += ($item.spec.devices | length)
  elif $item.kind == "ResourceClaim" then .allocated += ($item.status.allocation.devices.results | length)
  else . end)
