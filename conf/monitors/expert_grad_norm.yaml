# @package monitors.expert_grad_norm
# The norm of each expert's gradients, to the local record.
defaults: [/monitorkit/base]
source: grad
stats: [l2]
slice_dim: auto
layers: '(^|\.)(local_)?experts\.'
exclude: null
group_by: [expert]
to: file
every: ${monitorkit.every}
start: 0
stop: null
