# @package monitors.param_audit
# One table of what really trains, from the first 20 steps.
defaults: [/monitorkit/base]
source: param
stats: [shape, trainable, grad.absmax, moved, finding]
hook: on_before_optimizer_step
layers: null
exclude: null
group_by: [tensor]
to: table
over: run
every: 1
start: 0
stop: 20
