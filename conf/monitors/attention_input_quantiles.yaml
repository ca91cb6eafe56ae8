# @package monitors.attention_input_quantiles
# Eleven percentiles of what enters each attention module.
defaults: [/monitorkit/base]
source: input
stats: [p0, p1, p5, p10, p25, p50, p75, p90, p95, p99, p100]
layers: '(?i)(?<!\.c_)(attn|attention)$'
exclude: null
types: null
mask: null
group_by: [module]
stage: train
every: ${monitorkit.every}
optional: true
exact: false
start: 0
stop: null
