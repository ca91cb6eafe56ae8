# @package monitors.dead_units
# The share of each nonlinearity's units that stayed at zero for a whole epoch.
defaults: [/monitorkit/base]
source: output
stats: [zero_frac, max]
channel_dim: auto
layers: '@nonlinearity'
exclude: null
types: null
mask: null
group_by: [module]
stage: [train, validate, test, predict]
every: 1
over: epoch
to: charts
start: 0
stop: null
