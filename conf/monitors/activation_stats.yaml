# @package monitors.activation_stats
# Mean, spread and largest magnitude of each leaf module's output.
defaults: [/monitorkit/base]
source: output
stats: [mean, std, absmax]
layers: null
exclude: 'drop(out)?\d*$'
types: null
mask: null
group_by: [module]
stage: train
every: ${monitorkit.every}
start: 0
stop: null
