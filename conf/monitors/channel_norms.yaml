# @package monitors.channel_norms
# The norm and sum of squares of each input channel of the linear layers, as pruning uses them.
defaults: [/monitorkit/base]
source: input
stats: [l2, sumsq]
channel_dim: auto
reduce: pool
layers: '@linear'
exclude: null
types: null
mask: null
group_by: [module]
stage: [train, validate, test, predict]
every: 1
over: run
to: file
start: 0
stop: null
