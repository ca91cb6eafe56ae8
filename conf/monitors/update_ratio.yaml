# @package monitors.update_ratio
# The RMS of the optimizer's update over that of the weights.
defaults: [/monitorkit/base]
source: update
stats: [rms/param.rms]
group_by: [total, block]
layers: null
exclude: null
every: ${monitorkit.every}
start: 0
stop: null
