# @package monitors.weight_stats
# Mean, spread, extremes and share of zeros of the weights, per block.
defaults: [/monitorkit/base]
source: param
stats: [mean, std, min, max, zero_frac]
hook: on_before_optimizer_step
layers: null
exclude: null
group_by: [total, block]
every: ${monitorkit.every}
start: 0
stop: null
