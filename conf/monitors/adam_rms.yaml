# @package monitors.adam_rms
# sqrt(mean(g^2 / max(v, eps^2))), which rises just before a spike in the loss.
defaults: [/monitorkit/base]
source: adam_ratio
stats: [rms]
group_by: [total, block]
layers: null
exclude: null
every: ${monitorkit.every}
start: 0
stop: null
