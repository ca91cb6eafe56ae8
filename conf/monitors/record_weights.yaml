# @package monitors.record_weights
# For the flight recorder: the range of every parameter.
defaults: [/monitorkit/base]
source: param
stats: [min, max]
layers: null
exclude: null
to: ring
every: 1
