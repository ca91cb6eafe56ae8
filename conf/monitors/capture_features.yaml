# @package monitors.capture_features
# Each block's output for the first samples, to a file.
defaults: [/monitorkit/base]
source: output
stats: [first8]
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
