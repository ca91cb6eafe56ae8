# @package monitors.dead_experts
# Finds routers that send some of their experts almost no tokens.
defaults: [/monitorkit/base]
source: router
stats: [starved_frac, load]
when:
  stat: starved_frac
  above: 0.1
  patience: 2
  clears_after: 2
  hint: Add a load-balancing loss or raise its weight, or lower the router's learning rate.
then: [report]
to: file
over: 50
layers: '@router'
exclude: null
mask: ${oc.select:monitors.expert_load.mask,null}
top_k: ${oc.select:monitors.expert_load.top_k,null}
stage: train
every: 5
start: 0
stop: null
