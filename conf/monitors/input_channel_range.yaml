# @package monitors.input_channel_range
# The running range of each input channel, for both operands of a two-input module.
defaults: [/monitorkit/base]
source: input
stats: [absmax, min, max]
select: [0, 1]
channel_dim: auto
layers: ['@linear', '@two_inputs']
exclude: 'loss|criterion|rotary'
types: null
mask: null
group_by: [module]
stage: [train, validate, test, predict]
every: 1
over: run
to: file
start: 0
stop: null
