# @package monitors.param_norm
# The norm of the trainable weights, in total and per block.
defaults: [/monitorkit/base]
source: param
stats: [l2]
hook: on_before_optimizer_step
layers: null
exclude: null
trainable: true
group_by: [total, block]
every: ${monitorkit.every}
start: 0
stop: null
