# @package monitors.logit_quantiles
# Eleven percentiles of the last layer's output.
defaults: [/monitorkit/base]
source: output
stats: [p0, p1, p5, p10, p25, p50, p75, p90, p95, p99, p100]
layers: '@head'
exclude: null
types: null
mask: null
group_by: [module]
stage: train
every: ${monitorkit.every}
exact: false
start: 0
stop: null
