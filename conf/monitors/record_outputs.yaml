# @package monitors.record_outputs
# For the flight recorder: the range of every module's outputs.
defaults: [/monitorkit/base]
source: output
stats: [min, max]
select: '*'
layers: '.'  # every module, not only the leaves
exclude: null
optional: true
to: ring
every: 1
