# @package monitors.grad_norm
# The norm of the gradients before clipping, in total and per block.
defaults: [/monitorkit/base]
source: grad
stats: [l2]
hook: on_before_optimizer_step
layers: null
exclude: null
group_by: [total, block]
every: ${monitorkit.every}
start: 0
stop: null
