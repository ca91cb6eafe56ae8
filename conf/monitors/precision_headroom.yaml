# @package monitors.precision_headroom
# The share of linear layers' outputs that fp16 and FP8 would flush to zero or overflow.
defaults: [/monitorkit/base]
source: output
stats: [underflow_fp16, overflow_fp16, underflow_e4m3, overflow_e4m3, underflow_e5m2, overflow_e5m2]
layers: '@linear'
exclude: null
types: null
mask: null
group_by: [total, block]
stage: train
every: ${monitorkit.every}
start: 0
stop: null
