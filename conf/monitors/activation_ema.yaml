# @package monitors.activation_ema
# Moving averages of the mean and spread of each block's output.
defaults: [/monitorkit/base]
source: output
stats: [mean_ema, std_ema]
layers: '@block'
exclude: null
types: null
mask: null
group_by: [module]
stage: train
every: ${monitorkit.every}
window: 100
start: 0
stop: null
