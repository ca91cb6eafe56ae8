# @package monitors.expert_load
# How evenly each router spreads the tokens, and the entropy and log Z of its logits.
defaults: [/monitorkit/base]
source: router
stats: [max_violation, load_entropy, idle_frac, routing_entropy, router_log_z, load]
layers: '@router'
exclude: null
mask: null
top_k: null  # for a router that returns no indices; by default the model's own
stage: train
every: ${monitorkit.every}
start: 0
stop: null
