# @package monitors.weight_drift
# How far each block's trainable weights have moved since training began, over their initial norm.
defaults: [/monitorkit/base]
source: change
stats: [l2/initial.l2]
offload: false  # true keeps the reference copy on the host
layers: null
exclude: null
group_by: [total, block]
every: ${monitorkit.every}
start: 0
stop: null
