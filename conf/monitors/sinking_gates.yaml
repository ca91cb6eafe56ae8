# @package monitors.sinking_gates
# Finds routers whose logits have all sunk so far that a sigmoid gives the experts no weight.
defaults: [/monitorkit/base]
source: router
stats: [router_log_z]
when:
  stat: router_log_z
  below: -20
  patience: 2
  clears_after: 2
  hint: "If the gates are sigmoids, the experts get next to no weight, however even their load. Add a router z-loss."
then: [report]
to: file
layers: '@router'
exclude: null
mask: ${oc.select:monitors.expert_load.mask,null}
top_k: ${oc.select:monitors.expert_load.top_k,null}
stage: train
every: ${monitorkit.every}
start: 0
stop: null
