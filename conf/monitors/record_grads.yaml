# @package monitors.record_grads
# For the flight recorder: the range of every parameter's gradient.
defaults: [/monitorkit/base]
source: grad
stats: [min, max]
layers: null
exclude: null
to: ring
every: 1
