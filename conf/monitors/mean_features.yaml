# @package monitors.mean_features
# The element-wise mean of each block's output over the batches, to a file.
defaults: [/monitorkit/base]
source: output
stats: [mean_tensor]
layers: '@block'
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
