# @package monitors.activation_grads
# The size of the gradient that reaches each block's output.
defaults: [/monitorkit/base]
source: output_grad
stats: [rms, absmax]
layers: '@block'
exclude: null
types: null
mask: null
group_by: [module]
stage: train
every: ${monitorkit.every}
start: 0
stop: null
