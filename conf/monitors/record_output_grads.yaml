# @package monitors.record_output_grads
# For the flight recorder: the range of the gradient at every module's outputs.
defaults: [/monitorkit/base]
source: output_grad
stats: [min, max]
select: '*'
layers: '.'  # every module, not only the leaves
exclude: null
optional: true
to: ring
every: 1
