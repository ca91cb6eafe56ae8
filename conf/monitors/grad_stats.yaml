# @package monitors.grad_stats
# Mean and largest gradient magnitude, and their moving averages, at three points of the step.
defaults: [/monitorkit/base]
source: grad
stats: [absmean, absmax, absmean_avg, absmax_avg, absmean_ratio, absmax_ratio]
window: 100
hook: [on_after_backward, on_before_optimizer_step, on_before_zero_grad]
layers: null
exclude: null
group_by: [total]
every: ${monitorkit.every}
start: 0
stop: null
