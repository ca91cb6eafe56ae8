# @package monitors.record_inputs
# For the flight recorder: the range of every module's input.
defaults: [/monitorkit/base]
source: input
stats: [min, max]
layers: '.'  # every module, not only the leaves
exclude: null
optional: true
to: ring
every: 1
