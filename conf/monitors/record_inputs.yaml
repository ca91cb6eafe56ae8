# @package monitors.record_inputs
# For the flight recorder: the range of every module's inputs.
defaults: [/monitorkit/base]
source: input
stats: [min, max]
select: '*'
layers: '.'  # every module, not only the leaves
exclude: null
optional: true
to: ring
every: 1
