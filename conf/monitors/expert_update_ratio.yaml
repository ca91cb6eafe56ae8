# @package monitors.expert_update_ratio
# The RMS of each expert's update over that of its weights, to the local record.
defaults: [/monitorkit/base]
source: update
stats: [rms/param.rms]
slice_dim: auto
layers: '(^|\.)(local_)?experts\.'
exclude: null
group_by: [expert]
to: file
every: ${monitorkit.every}
start: 0
stop: null
