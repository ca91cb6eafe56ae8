# @package monitors.residual_growth
# The RMS of the residual stream after each block.
defaults: [/monitorkit/base]
source: output
stats: [rms]
mask: null
group_by: [module]
layers: '@block'
exclude: null
stage: train
every: ${monitorkit.every}
start: 0
stop: null
