# @package monitors.grad_stats
# Mean and largest gradient magnitude after backward, before the step and before zeroing.
defaults: [/monitorkit/base]
source: grad
stats: [absmean, absmax]
hook: [on_after_backward, on_before_optimizer_step, on_before_zero_grad]
layers: null
exclude: null
group_by: [total]
every: ${monitorkit.every}
start: 0
stop: null
