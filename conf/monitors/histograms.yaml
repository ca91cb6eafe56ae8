# @package monitors.histograms
# Histograms of the gradients and the weights, per block.
defaults: [/monitorkit/base]
source: grad
stats: [histogram, param.histogram]
hook: on_before_optimizer_step
layers: null
exclude: null
group_by: [block]
exact: false
every: ${monitorkit.every}
start: 0
stop: null
