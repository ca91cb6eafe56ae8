# @package monitors.channel_range
# The running range of each output channel of the linear layers.
defaults: [/monitorkit/base]
source: output
stats: [absmax, min, max]
channel_dim: auto
layers: '@linear'
exclude: null
types: null
mask: null
group_by: [module]
stage: [train, validate, test, predict]
every: 1
over: run
to: charts
start: 0
stop: null
